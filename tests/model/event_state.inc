// One slot of the table, and proto/event_state.{hpp,cpp} under the same names. Each `atomic` holds
// at most one access to shared memory, so the steps are those of the code.
#include "common.inc"

#define HOLDERS 3
#define DAEMON 3

// `closed`, `lost` and `orphaned` differ only in the error that they give.
#define OPEN 0
#define ENDED 1
#define BROKEN 2
#define HEALTH(status) ((status) & 3)

#define RELEASE 16
#define DEAD_OWNER 255
#ifdef FAULT_ONE_UNSETTLED_VALUE
#define UNSETTLED(generation) 128
#else
#define UNSETTLED(generation) (128 + (generation))
#endif

byte generation, word, status, last_good = UNSETTLED(0), issued, owner;
byte base[2];  // by generation
byte last_ticket[HOLDERS];
byte in_use, recorders, left;  // sets of holders

// The epoch is only ever compared with what a sleeper was told, so this keeps the outcome and not the number.
bit marked;
byte epoch_unchanged, asleep;  // sets of holders

// What really happened in this generation, for the checks alone.
byte worked;    // the set of tickets whose work has run
byte promised;  // the newest ticket that completed before a break, or that anyone was told had completed

#define TICKET ((word - base[life]) & 255)
#define ALL_WORKED(ticket) ((ticket) < 7 && (worked | 1) % BIT((ticket) + 1) == BIT((ticket) + 1) - 1)

// A thread's variables. They are zeroed after use, which merges states that differ in nothing else.
#define LOCALS byte life = generation, seen, before, completed, health; bit inside, broke
#define FORGET seen = 0; before = 0; completed = 0; health = 0; inside = 0; broke = 0

inline begin(next) {
  atomic { generation = next; worked = 0; promised = 0 }
  status = OPEN;
  last_good = UNSETTLED(next);
  issued = 0;
  owner = 0;
#ifdef FAULT_RESET_COMPLETED
  word = 0;
#endif
  base[next] = word
}

// By a thread or a stream.
inline complete(ticket) {
  CHECK(no_stray_write, life == generation);
  word = base[life] + ticket;
  worked = worked | BIT(ticket);
  promised = (HEALTH(status) != BROKEN && ticket > promised -> ticket : promised)
}

// Every reading passes through here. One of an older generation is thrown away by `require_open`.
inline report(ticket, found) {
  completed = ticket;
  health = found;
  seen = 0;
  before = 0;
  if
  :: life == generation ->
     CHECK(no_false_success, ALL_WORKED(completed));
     CHECK(tickets_stay_good, health == OPEN || completed >= promised);
     promised = (completed > promised -> completed : promised)
  :: else
  fi
}

inline settle_last_good() {
  if
#ifndef FAULT_LAST_GOOD_REWRITTEN
  :: atomic { last_good != UNSETTLED(life) -> report(last_good, BROKEN) }
#endif
  :: else ->
     seen = (TICKET < RELEASE -> TICKET : 0);
     atomic {
       if
#if !defined(FAULT_LAST_GOOD_REWRITTEN) && !defined(FAULT_LAST_GOOD_STORED)
       :: last_good != UNSETTLED(life)
#endif
       :: else -> CHECK(no_stray_write, life == generation); last_good = seen
       fi;
       report(last_good, BROKEN)
     }
  fi
}

inline observe_ended() {
  before = status;
  do
  :: HEALTH(before) == BROKEN -> settle_last_good(); break
  :: atomic {
       HEALTH(before) != BROKEN;
#ifndef FAULT_NO_SECOND_READ
       seen = TICKET
#endif
     }
     if
     :: atomic { status == before && seen < RELEASE -> report(seen, HEALTH(status)) } break
     :: atomic { status == before && seen >= RELEASE -> report(0, BROKEN) } break
     :: atomic { status != before -> before = status }
     fi
  od
}

// Sets `completed` and `health`.
inline observe() {
#ifdef FAULT_STATUS_BEFORE_WORD
  before = status;
  if
  :: atomic { HEALTH(before) == OPEN && TICKET < RELEASE -> report(TICKET, OPEN) }
#else
  atomic { seen = TICKET; completed = 0; health = 0 }
  if
  :: atomic { HEALTH(status) == OPEN && seen < RELEASE -> report(seen, OPEN) }
#endif
  :: else -> observe_ended()
  fi
}

inline release_streams() {
#ifdef FAULT_RELEASE_BEFORE_LAST_GOOD
  word = base[life] + RELEASE;
  settle_last_good();
#else
  settle_last_good();
  atomic { word = base[life] + RELEASE; completed = 0; health = 0 }
#endif
}

// The code's loop of exchanges comes to one atomic step, because a failed one changes nothing.
inline join(holder) {
  recorders = recorders | BIT(holder);
#ifdef FAULT_JOIN_UNCOUNTED
  status = (HEALTH(status) == BROKEN -> status : OPEN)
#else
  status = (HEALTH(status) == BROKEN -> status : (status | 3) + 1)
#endif
}

inline announce_sleep(holder) {
  atomic { marked = 1; epoch_unchanged = epoch_unchanged | BIT(holder) }
}

inline sleep(holder) {
  asleep = asleep | (epoch_unchanged & BIT(holder))
}

inline wake_and_unmark() {
  atomic { marked = 0; epoch_unchanged = 0 }
  asleep = 0
}

inline wake() {
#ifdef FAULT_ANY_WAKE_UNMARKS
  wake_and_unmark()
#else
  epoch_unchanged = 0;
  asleep = 0
#endif
}

inline disown() {
  owner = 0;
  if
  :: marked -> wake_and_unmark()
  :: else
  fi
}

inline break_for_good() {
  status = BROKEN;
  release_streams();
  wake()
}

// Sets `broke`.
inline break_if_unfinished(holder) {
  if
#ifndef FAULT_OWNER_IGNORED
  :: atomic { owner == holder + 1 -> inside = 1; broke = 1 }
#endif
  :: else ->
     observe();
     atomic { broke = (last_ticket[holder] > completed); completed = 0; health = 0 }
  fi;
  if
  :: atomic {
       broke ->
       CHECK(close_breaks_nothing, HAS(dead, holder) || HEALTH(status) == BROKEN)
     }
     break_for_good();
     atomic { owner = (inside -> DEAD_OWNER : owner); inside = 0 }
  :: else
  fi
}

// A holder entry's flag is never cleared, so reading them in turn is the same as reading them at once.
inline end_without_recorder(among) {
  before = status;
  do
  :: HEALTH(before) == BROKEN || (recorders & among) != 0 -> break
  :: else ->
     if
     :: atomic { status == before -> status = before - HEALTH(before) + ENDED } break
     :: atomic { status != before -> before = status }
     fi
  od;
  before = 0;
#ifdef FAULT_WAKE_ONLY_ON_CHANGE
  if
  :: HEALTH(status) == ENDED -> wake()
  :: else
  fi
#else
  wake()
#endif
}
