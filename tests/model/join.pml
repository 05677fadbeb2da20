// Consumers join a channel while its producer sends: proto/ring.cpp and client/channel/. Anyone may die at any
// step. The other models cover the events, so here each is a pair of counters and a flag for its end.
//
// FAULT_INTACT_BEFORE_ENTER     no_overwritten_read  A consumer reads `oldest_intact`, and only then enters.
// FAULT_NO_LOOK_AFTER_GIVING_UP no_overwritten_read  The producer raises `oldest_intact`, and looks for no newcomer.
// FAULT_JOINS_READ_LAST         no_overwritten_read  The producer reads the count of joins after the entries.
// FAULT_COUNT_BEFORE_ENTRY      no_overwritten_read  A consumer counts its join, and then fills in its entry.
// FAULT_NO_WAIT_FOR_FIRST       no_overwritten_read  The producer reuses a slot before anyone has joined.
// FAULT_FIRST_LIKE_THE_REST     first_gets_all       The first consumer starts after `issued` too.
// FAULT_SUCCESSOR_LIKE_THE_REST successor_gets_rest  One that finds no other starts after `issued` too.
// FAULT_DEPARTED_KEPT           no_hang              The producer waits for a consumer that has gone.
#include "common.inc"

#define SLOTS 1
#define MESSAGES 3
#define ENTRIES 2
#define PRODUCER 3
#define UNSETTLED 128

// Consumer n has the `done` event with id n + 1.
#define ID (me + 1)

byte joins, first_consumer, entry_done[ENTRIES], entry_first[ENTRIES], wanted[ENTRIES];
byte oldest_intact = 1;
byte content[SLOTS];  // the ticket of the message in the slot and its header, or 0 while it is being written
byte issued, completed;
bit ready_ended;
byte done_completed[3];  // by id
byte done_ended;         // a set of ids
byte granted[ENTRIES];   // the daemon's record of who has each entry

#define LATER(a, b) ((a) > (b) -> (a) : (b))

// Sets `first`, or leaves 0 if the entry has changed hands. `newest` is `issued` as it was read before.
inline settle(index, done) {
  // `wanted` is fixed until the entry changes hands, and `first_consumer` for good, so they share this step.
  atomic {
    first_consumer = (first_consumer == 0 -> done : first_consumer);
    first = (wanted[index] != 0 -> wanted[index] : newest + 1);
    first = LATER(first, (intact != 0 -> intact : oldest_intact));
#ifndef FAULT_FIRST_LIKE_THE_REST
    first = (first_consumer == done -> 1 : first);
#endif
    newest = 0; intact = 0
  }
  atomic {
    entry_first[index] = (entry_first[index] == UNSETTLED + done -> first : entry_first[index]);
    first = 0
  }
  first = entry_first[index];
  first = (first < UNSETTLED && entry_done[index] == done -> first : 0)
}

inline enter() {
#ifdef FAULT_COUNT_BEFORE_ENTRY
  joins++;
#endif
  atomic { wanted[entry] = requested; requested = 0; entry_first[entry] = UNSETTLED + ID }
  entry_done[entry] = ID;
#ifndef FAULT_COUNT_BEFORE_ENTRY
  joins++
#endif
}

// To the producer, a close is the same as a death between two messages.
active [2] proctype Consumer() {
  byte me = _pid - 1, entry, newest, first, next, requested, intact, rest;
  {
    // The other's cursor no longer moves once it has gone. Else consumer 1 has waited for the name.
    atomic {
      entry = (granted[0] == 0 -> 0 : 1);
      granted[entry] = ID;
      if
      :: HAS(dead, (1 - me)) && first_consumer == 2 - me ->
         rest = done_completed[first_consumer] + 1;
#ifndef FAULT_SUCCESSOR_LIKE_THE_REST
         requested = rest
#endif
      :: else -> requested = me
      fi
    }
#ifdef FAULT_INTACT_BEFORE_ENTER
    intact = oldest_intact;
#endif
    enter();
    newest = issued;
    settle(entry, ID);
    atomic {
      CHECK(first_gets_all, first != 0 && (first == 1 || first_consumer != ID));
      CHECK(successor_gets_rest, rest == 0 || first == rest);
      next = first; first = 0; entry = 0; rest = 0
    }
    do
    :: completed >= next ->
       // The last moment of the reading is the one that matters, so it shares a step with the release.
       atomic { CHECK(no_overwritten_read, content[next % SLOTS] == next); done_completed[ID]++; next++ }
    :: atomic { completed < next && ready_ended -> next = 0 } break
    od;
end:
    false
  } unless {
    atomic {
      kill[me] ? _; dead = dead | BIT(me);
      entry = 0; newest = 0; first = 0; next = 0; requested = 0; intact = 0; rest = 0
    }
  }
}

// The daemon ends a dead process's event, and then frees its entry. A holder's `PeerMonitor` does only the first.
active proctype Daemon() {
end:
  do
  :: atomic { HAS(dead, 0) && !HAS(done_ended, 1) -> done_ended = done_ended | BIT(1) }
  :: atomic { HAS(dead, 1) && !HAS(done_ended, 2) -> done_ended = done_ended | BIT(2) }
  :: atomic { granted[0] != 0 && HAS(done_ended, granted[0]) -> granted[0] = 0 }
  :: atomic { HAS(dead, PRODUCER) && !ready_ended -> ready_ended = 1 }
  od
}

// The producer's consumer set. A member's first ticket is 0 for an id that is not in it.
byte known_joins, seen[ENTRIES], member_first[3];

inline refresh() {
#ifndef FAULT_JOINS_READ_LAST
  known_joins = joins;
#endif
  do
  :: atomic { entry < ENTRIES && entry_done[entry] == seen[entry] -> entry++ }
  :: atomic { entry < ENTRIES && entry_done[entry] != seen[entry] -> seen[entry] = entry_done[entry] }
     newest = issued;
     settle(entry, seen[entry]);
     // Opening the event can fail only if it has ended.
     atomic {
       if
       :: member_first[seen[entry]] = first
       :: HAS(done_ended, seen[entry])
       fi;
       first = 0;
       entry++
     }
  :: atomic { entry == ENTRIES -> entry = 0 } break
  od;
#ifdef FAULT_JOINS_READ_LAST
  known_joins = joins
#endif
}

#define LAST_USE (sent + 1 > SLOTS -> sent + 1 - SLOTS : 0)
#define STILL_HAS(id) (member_first[id] != 0 && member_first[id] - 1 + done_completed[id] < LAST_USE)

#ifdef FAULT_DEPARTED_KEPT
#define HAS_LEFT(id) false
#else
#define HAS_LEFT(id) HAS(done_ended, id)
#endif

#ifdef FAULT_NO_WAIT_FOR_FIRST
#define AWAITS_FIRST false
#else
#define AWAITS_FIRST (LAST_USE != 0 && known_joins == 0)
#endif

inline drop_departed(id) {
  member_first[id] = (HAS_LEFT(id) -> 0 : member_first[id])
}

active proctype Producer() {
  byte sent, entry, newest, first, intact;
  {
    do
    :: sent == MESSAGES -> break
    :: else ->
       drop_departed(1);
       drop_departed(2);
       if
       :: known_joins != joins -> refresh()
       :: else ->
          // The counters only grow, so reading them at once is the same as reading them in turn.
          if
          :: known_joins != 0 && member_first[1] == 0 && member_first[2] == 0 -> break  // deserted
          :: AWAITS_FIRST -> end_nobody_came: joins != 0
          :: STILL_HAS(1) -> !STILL_HAS(1) || HAS_LEFT(1)
          :: !STILL_HAS(1) && STILL_HAS(2) -> !STILL_HAS(2) || HAS_LEFT(2)
          :: atomic { else -> oldest_intact = LATER(oldest_intact, LAST_USE + 1) }
             if
#ifndef FAULT_NO_LOOK_AFTER_GIVING_UP
             :: LAST_USE != 0 && known_joins != joins
#endif
             :: else ->
                content[(sent + 1) % SLOTS] = 0;
                atomic { sent++; content[sent % SLOTS] = sent; issued = sent }
                completed = sent
             fi
          fi
       fi
    od;
    ready_ended = 1
  } unless {
    atomic { kill[PRODUCER] ? _; dead = dead | BIT(PRODUCER); sent = 0; entry = 0; newest = 0; first = 0 }
  }
}
