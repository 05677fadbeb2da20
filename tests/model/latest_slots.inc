// The loans of a `latest` channel: proto/loans.cpp, and in client/channel/, latest_slots.cpp, consumer_latest.cpp
// and `ProducerState::take`. join.pml covers the consumer set, so here `members` is those who were alive and had
// joined at one instant. The other models cover the events, so here a death ends one at once: until then, a dead
// process is the same as a stopped one. Sharing an older message is the same as being slow to claim it.
bit ready_ended;
byte pending[2];  // records of each consumer's `done` event

// Until then the producer or a stream can always take a step.
#define MAY_HANG (ready_ended && pending[0] == 0 && pending[1] == 0)
#include "common.inc"

#define PRODUCER 3
#define MOST_LENT (SLOTS - 2)
#define CLAIM 64
#define HELD 128

byte offer[SLOTS], loans[2 * SLOTS];
byte content[SLOTS];  // the ticket of the message in the slot and its header, or 0 while it is being written
byte issued, completed;
byte joined;  // a set of consumers
bit entry_of[2];

// Only for the checks: HELD, or the `done` ticket that a consumer's reads of a slot end with.
byte reads[2 * SLOTS];
#define READS(who, slot) reads[(who) * SLOTS + (slot)]
#define IS_READING(who, slot) (READS(who, slot) != 0)

#define LOAN(who, slot) loans[entry_of[who] * SLOTS + (slot)]
#define IS_HELD(who, slot) (LOAN(who, slot) >= HELD)
#define IS_CLAIM(who, slot) (LOAN(who, slot) == CLAIM)
#ifdef FAULT_PENDING_READS_IGNORED
#define MAY_BE_READING(who, slot) IS_HELD(who, slot)
#else
#define MAY_BE_READING(who, slot) (!IS_CLAIM(who, slot) && LOAN(who, slot) != 0)
#endif

// The producer's slots, oldest message first, and the last ticket of each.
byte queue[SLOTS], ticket_in[SLOTS];

// A dead producer's pending slot stays 0, which stands for whatever its GPU still writes there.
inline complete() {
  completed++;
  for (i : 0 .. SLOTS - 1) { content[i] = (ticket_in[i] == completed -> completed : content[i]) }
  i = 0
}

// Tickets of `done` count from the last complete one, which saves states.
inline end_reads(who) {
  for (i : 0 .. SLOTS - 1) {
    LOAN(who, i) = (LOAN(who, i) != 0 && LOAN(who, i) < CLAIM -> LOAN(who, i) - 1 : LOAN(who, i));
    READS(who, i) = (READS(who, i) != 0 && READS(who, i) < CLAIM -> READS(who, i) - 1 : READS(who, i))
  }
  pending[who]--; i = 0
}

active proctype Streams() {
  byte i;
end:
  do
  :: d_step { completed < issued && !HAS(dead, PRODUCER) -> complete() }
  :: d_step { pending[0] != 0 -> end_reads(0) }
  :: d_step { pending[1] != 0 -> end_reads(1) }
  od
}

#if defined(FAULT_CLAIMS_NOT_COUNTED)
#define COUNTS(who, slot) MAY_BE_READING(who, slot)
#elif defined(FAULT_READS_NOT_COUNTED)
#define COUNTS(who, slot) (LOAN(who, slot) >= CLAIM)
#else
#define COUNTS(who, slot) (IS_CLAIM(who, slot) || MAY_BE_READING(who, slot))
#endif
#define WORD(set, who, slot) (HAS(set, who) && COUNTS(who, slot) -> LOAN(who, slot) : 0)
#define WORDS(set, slot) (WORD(set, 0, slot) | WORD(set, 1, slot))

#ifdef FAULT_DEAD_LOANS_COUNTED
#define DEPARTED 0
#else
#define DEPARTED dead
#endif

#ifdef FAULT_COUNT_WITH_OLD_SET
#define JOINED known
#else
#define JOINED joined
#endif

#ifdef FAULT_NO_COUNT
#define HAS_COUNTED true
#else
#define HAS_COUNTED (i >= SLOTS)
#endif

#ifdef FAULT_WAITS_WHILE_HOLDING
#define MAY_REFUSE false
#else
#define MAY_REFUSE (holding != 0)
#endif

// Whether a slot other than `slot` is in the way of a consumer with an up-to-date consumer set.
#define TAKEN(n) (n < SLOTS && n != slot && WORDS(joined & ~DEPARTED, n % SLOTS) != 0)
#define HAS_ROOM (1 + TAKEN(0) + TAKEN(1) + TAKEN(2) + TAKEN(3) + TAKEN(4) <= MOST_LENT)

inline next_beside() {
  i = (i + 1 == slot -> i + 2 : i + 1)
}

inline end_attempt() {
#ifdef HAS_ENOUGH_SLOTS
  for (i : 0 .. SLOTS - 1) { words[i] = 0 }
#endif
  i = 0; members = 0; in_use = 0; held = 0; changed = 0
}

inline look_again() {
  LOAN(me, slot) = 0; newest = 0; slot = 0;
  goto look
}

// Only this consumer changes its own loans, so one step can read both words of a slot.
inline count_slot() {
  in_use = in_use + (WORDS(members, i) != 0);
  held = held + (holding != 0 && WORDS(members, i) >= HELD);
#ifdef HAS_ENOUGH_SLOTS
  words[i] = (holding != 0 -> WORD(members, 1 - me, i) : 0);
#endif
  next_beside()
}

// To the others, a close is the same as a death with nothing held.
active [2] proctype Consumer() {
  byte me = _pid - 2, known, members, last, holding, receives;
  byte newest, slot, i, in_use, held, words[SLOTS];
  bit changed;
  {
    // Nobody who is alive has the entry, so what it forgets is one step.
    atomic {
      entry_of[me] = (HAS(joined & dead, 1 - me) -> entry_of[1 - me] : me);
#ifndef FAULT_OLD_LOANS_KEPT
      for (i : 0 .. SLOTS - 1) { LOAN(me, i) = 0 }
#endif
      i = 0
    }
    atomic {
      joined = joined | BIT(me);
#ifdef FAULT_COUNT_WITH_OLD_SET
      known = joined
#endif
    }

idle:
    if
    :: atomic {
         holding != 0 ->  // it releases either of its messages
         do
         :: READS(me, slot) == HELD -> break
         :: slot < SLOTS - 1 && (READS(me, slot) != HELD || holding > 1 && i == 0) ->
            i = i + (READS(me, slot) == HELD); slot++
         od;
         if
         :: LOAN(me, slot) = 0
         :: ON_STREAMS -> pending[me]++; LOAN(me, slot) = pending[me]
         fi;
         READS(me, slot) = LOAN(me, slot);
         holding--; slot = 0; i = 0;
         goto idle
       }
    :: atomic { receives < RECEIVES && holding < MOST_HELD -> receives++; goto look }
    :: atomic { holding == 0 && receives == RECEIVES -> last = 0; goto end }
    fi;

    // A ticket is offered in one slot only, so a later `find` gives the same slot or starts again.
look:
    if
    :: atomic { completed <= last && ready_ended -> receives = RECEIVES; goto idle }
    :: atomic {
         completed > last ->
         newest = completed;
         do
         :: slot < SLOTS - 1 && offer[slot] != newest -> slot++
         :: else -> break
         od;
         CHECK(newest_stays, offer[slot] == newest && content[slot] == newest)
       }
    fi;

    LOAN(me, slot) = CLAIM;
#ifndef FAULT_NO_SECOND_LOOK
    if
    :: offer[slot] == newest
    :: atomic { else -> look_again() }
    fi;
#endif
    if
    :: atomic { members = JOINED & ~DEPARTED; i = (slot == 0); in_use = 1; held = 1 }
    :: atomic { look_again() }  // the consumer set is out of date
    fi;

    do
    :: d_step { !HAS_COUNTED -> count_slot() }
    :: atomic {
         HAS_COUNTED && in_use <= MOST_LENT ->
         end_attempt();
         if
#ifndef FAULT_CONFIRM_BY_STORE
         :: !IS_CLAIM(me, slot) -> newest = 0; slot = 0; goto look
#endif
         :: else
         fi;
         CHECK(no_overwritten_read, content[slot] == newest);
         LOAN(me, slot) = HELD + newest; READS(me, slot) = HELD;
         last = (receives < RECEIVES -> newest : 0); holding++; newest = 0; slot = 0;
         goto idle
       }
#ifdef HAS_ENOUGH_SLOTS
    :: atomic { HAS_COUNTED && MAY_REFUSE && held > MOST_LENT -> i = (slot == 0) }
#ifndef FAULT_COUNT_ONCE
       do
       :: d_step { i < SLOTS -> changed = changed || words[i] != WORD(members, 1 - me, i); next_beside() }
       :: i >= SLOTS -> break
       od;
#endif
       atomic { CHECK(no_false_limit, changed); end_attempt(); look_again() }
#else
    // The second count could only make it look again first.
    :: atomic {
         HAS_COUNTED && MAY_REFUSE && held > MOST_LENT ->
         end_attempt(); LOAN(me, slot) = 0; newest = 0; slot = 0;
         goto idle
       }
#endif
    // Here the second count only chooses between looking again at once and after a nap.
    // First it may cancel the other's claim on an older message.
    :: atomic {
         else -> end_attempt();
         do
         :: i < SLOTS && (i == slot || !IS_CLAIM(1 - me, i) || offer[i] >= newest) -> i++
         :: else -> break
         od
       }
#ifdef FAULT_CANCEL_BY_STORE
       atomic { if :: i < SLOTS -> LOAN(1 - me, i) = 0 :: else fi; i = 0 }
#else
       atomic { if :: i < SLOTS && IS_CLAIM(1 - me, i) -> LOAN(1 - me, i) = 0 :: else fi; i = 0 }
#endif
       LOAN(me, slot) = 0;
       atomic { HAS_ROOM || completed != newest || MAY_REFUSE -> newest = 0; slot = 0; goto look }
    od;

end:
    false
  } unless {
    atomic {
      kill[(MORTAL -> me : 2)] ? _;
      dead = dead | BIT(me);
      for (i : 0 .. SLOTS - 1) { READS(me, i) = 0 }
      end_attempt();
      pending[me] = 0; known = 0; last = 0; holding = 0; receives = 0; newest = 0; slot = 0
    }
  }
}

#define SLOT queue[at]
#define MAY_READ(who) (HAS(members, who) && MAY_BE_READING(who, SLOT))
#define WANTS(who) (MAY_READ(who) || HAS(members, who) && IS_CLAIM(who, SLOT))

// Moves `at` to the first outdated slot from there on.
inline seek(from) {
  at = from;
  do
  :: at < SLOTS && ticket_in[SLOT] != 0 && ticket_in[SLOT] >= newest -> at++
  :: else -> break
  od;
  busy = 0
}

// The rest of `withdraw`, after the offer has gone.
inline cancel(entry) {
#ifdef FAULT_CLAIMS_NOT_CANCELLED
  skip
#else
  loans[entry * SLOTS + SLOT] = (loans[entry * SLOTS + SLOT] == CLAIM -> 0 : loans[entry * SLOTS + SLOT])
#endif
}

inline move_to_front() {
  i = SLOT;
  do
  :: at > 0 -> queue[at] = queue[at - 1]; at--
  :: else -> break
  od;
  queue[0] = i; i = 0
}

active proctype Producer() {
  byte known, members, newest, at, i;
  bit busy;
  {
    d_step { for (i : 0 .. SLOTS - 1) { queue[i] = i }; i = 0 }

take:
    if
    :: atomic { ticket_in[SLOT] == 0 -> goto publish }  // nobody can find a slot that has had no message
    :: atomic { else -> known = joined; members = joined & ~dead }
    fi;
#ifdef FAULT_NEWEST_BY_ISSUE
    atomic { newest = issued; seek(0) }
#else
    atomic { newest = completed; seek(0) }
#endif

    do
    :: atomic { at < SLOTS -> busy = WANTS(0) }
       if
       :: atomic { busy || WANTS(1) -> seek(at + 1) }
       :: else ->
          offer[SLOT] = 0;
          cancel(0); cancel(1);
#ifndef FAULT_WITHDRAW_LAST
          busy = MAY_READ(0);
#endif
          if
#ifndef FAULT_WITHDRAW_LAST
          :: atomic { busy || MAY_READ(1) -> seek(at + 1) }
#endif
          :: atomic { else -> move_to_front(); goto searched }
          fi
       fi
    :: atomic { at == SLOTS -> seek(0); break }
    od;

#ifdef FAULT_ONE_PASS
    at = SLOTS;
#endif
#if !defined(FAULT_WITHDRAW_IN_TURN) && !defined(FAULT_ONE_PASS)
    do
    :: atomic { at < SLOTS -> offer[SLOT] = 0 }
       cancel(0);
       atomic { cancel(1); seek(at + 1) }
    :: atomic { at == SLOTS -> seek(0); break }
    od;
#endif
#ifndef FAULT_DEPARTED_DROPPED_EARLY
    // A consumer that saw a death may have borrowed in the dead one's stead.
    members = members & ~dead;
#endif
    do
#ifdef FAULT_WITHDRAW_IN_TURN
    :: atomic { at < SLOTS -> offer[SLOT] = 0 }
       cancel(0); cancel(1);
       busy = MAY_READ(0);
#else
    :: atomic { at < SLOTS -> busy = MAY_READ(0) }
#endif
       if
       :: atomic { busy || MAY_READ(1) -> seek(at + 1) }
       :: atomic { else -> move_to_front(); goto searched }
       fi
    :: atomic { at == SLOTS -> break }
    od;

searched:
    if
#ifndef FAULT_JOINS_NOT_RECHECKED
    :: atomic { known != joined -> known = 0; members = 0; newest = 0; at = 0; goto take }
#endif
    :: atomic {
         else ->
         known = 0; members = 0;
         if
         :: at == SLOTS -> CHECK(producer_never_waits, newest < issued); at = 0; goto own_writes
         :: else
         fi;
         // The first moment of the writing is the one that matters.
         CHECK(no_overwritten_read, !IS_READING(0, SLOT) && !IS_READING(1, SLOT));
         CHECK(newest_stays, completed == 0 || ticket_in[SLOT] != completed);
         content[SLOT] = 0; newest = 0
       }
    fi;

    // No consumer looks for a ticket before it has completed, so the offer and the record share a step.
publish:
    atomic {
#ifndef FAULT_OFFER_AFTER_RECORD
      offer[SLOT] = issued + 1;
#endif
      issued++; ticket_in[SLOT] = issued;
      if
      :: !ON_STREAMS -> complete()
      :: else
      fi;
      at = queue[0];
      for (i : 1 .. SLOTS - 1) { queue[i - 1] = queue[i] }
      queue[SLOTS - 1] = at; at = 0; i = 0;
#ifdef FAULT_OFFER_AFTER_RECORD
    }
    atomic {
      offer[queue[SLOTS - 1]] = issued;
#endif
      if
      :: issued < MESSAGES -> goto take
      :: else
      fi
    }
    atomic { completed == issued -> ready_ended = 1; goto end }

own_writes:
    atomic { completed != newest -> newest = 0; goto take }
end:
    false
  } unless {
    atomic {
      kill[(MORTAL -> PRODUCER : 2)] ? _;
      dead = dead | BIT(PRODUCER); ready_ended = 1;
      for (i : 0 .. SLOTS - 1) { queue[i] = 0; ticket_in[i] = 0 }
      issued = 0; known = 0; members = 0; newest = 0; at = 0; i = 0; busy = 0
    }
  }
}
