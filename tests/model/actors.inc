// Those who use an event: the GPU, daemon/registry/{registry,quarantine}.cpp, and in client/event/, host_wait.cpp,
// stream_waiter.cpp, event_recorder.cpp and open_event.cpp. Process n has holder entry n and one stream.
#include "event_state.inc"

#define DIES(me) kill[me] ? _; dead = dead | BIT(me); FORGET

// A stream is up to four operations, each a byte that includes its ticket, with the next one lowest.
#define WAIT_VALUE 8
#define WRITE_VALUE 16
#define USE_DATA 24
#define OPERATION (queue[me] & 24)
#define OPERAND (queue[me] & 7)
int queue[HOLDERS];

inline enqueue(operation) {
  assert(queue[me] < BIT(24));
  queue[me] = queue[me] | (operation) << 8 * ((queue[me] > 0) + (queue[me] > 255) + (queue[me] > 65535))
}

inline dequeue() { queue[me] = queue[me] >> 8 }

byte highest_word_wait[HOLDERS];

inline queue_ungated_wait(ticket) {
  enqueue(WAIT_VALUE + ticket);
  highest_word_wait[me] = ticket
}

// The family locks have gone and the grace has passed, which is taken to mean that the GPU work has stopped.
#define STOPPED(set, n) (!HAS(set, n) || (HAS(dead, n) && queue[n] == 0))
#define ALL_STOPPED(set) (STOPPED(set, 0) && STOPPED(set, 1) && STOPPED(set, 2))

// A killed process's work may be lost at any point, or run on while a forked child lives.
proctype Stream(byte me) {
  byte life = generation;
end:
  do
  :: atomic { OPERATION == WAIT_VALUE && word >= base[life] + OPERAND -> dequeue() }
  :: atomic { OPERATION == WRITE_VALUE -> complete(OPERAND); dequeue() }
  :: atomic {
       OPERATION == USE_DATA ->
       CHECK(no_false_success, life != generation || HEALTH(status) == BROKEN || ALL_WORKED(OPERAND));
       dequeue()
     }
  :: atomic { HAS(dead, me) && queue[me] != 0 -> queue[me] = 0 }
  :: timeout && queue[me] != 0 -> false  // it is blocked for ever
  od
}

// Waiting

#define ISSUED 0
#define COMPLETED 1
#define NEWS(ticket) (TICKET >= ticket || HEALTH(status) != OPEN)

// Only then is a wait that never ends the caller's own doing.
#define MAY_YET_BE_RECORDED(ticket) \
  (HEALTH(status) == OPEN && issued < ticket && (recorders & ~dead & ~left) != 0)

// Sets `found` if the wait is over: by success if `completed` has reached the ticket, else by `health`.
inline look(ticket, stage) {
  observe();
  atomic {
    found = (completed >= ticket || health != OPEN);
    completed = (found -> completed : 0)
  }
  if
  :: atomic { !found && stage == ISSUED && issued >= ticket -> found = 1 }
  :: else
  fi
}

// A look that finds nothing leaves no trace, so the spin is one look that may come at any time.
inline wait(ticket, stage) {
  do
  :: look(ticket, stage);
     if
     :: found -> break
     :: !found && issued >= ticket -> stage == ISSUED || NEWS(ticket)
     :: else ->
#ifdef FAULT_LOOK_BEFORE_ANNOUNCE
        look(ticket, ISSUED);
        announce_sleep(me);
#else
        announce_sleep(me);
        look(ticket, ISSUED);
#endif
        atomic {
          if
          :: !found -> sleep(me)
          :: else
          fi;
          epoch_unchanged = epoch_unchanged & ~BIT(me);
          found = 0;
          FORGET
        }
        if
        :: !HAS(asleep, me)
        :: atomic { timeout && MAY_YET_BE_RECORDED(ticket) -> break }
        fi
     fi
  od
}

inline block_stream(ticket) {
  queue_ungated_wait(ticket);
  enqueue(USE_DATA + ticket)
}

// The stage COMPLETED makes it `synchronize`, and ISSUED `block`. Its death would only be a thread that stops.
proctype Waiter(byte me, wanted, stage) {
  LOCALS; bit found;
  wait(wanted, stage);
  atomic {
    if
    :: found && completed < wanted && health == OPEN -> block_stream(wanted)
    :: else
    fi;
    found = 0; wanted = 0; stage = 0; FORGET
  }
}

// A `block` without its host part, which keeps a search small. It comes at any time after the record's issue,
// even after a break, since the thread may have stalled after its last look.
bit blocked;
proctype Blocker(byte me, wanted) {
end:
  atomic { issued >= wanted -> block_stream(wanted); blocked = 1 }
}

// Recording

#define ON_STREAM 0
#define ON_HOST 1

// Sets `owns`, unless the event is broken.
inline take_record_lock() {
  if
  :: HEALTH(status) == BROKEN
  :: else ->
     if
     :: atomic { owner == 0 -> owner = me + 1; owns = 1 }
        if
        :: !HAS(recorders, me) -> join(me)
        :: else
        fi
     :: HEALTH(status) == BROKEN && owner != 0
     fi
  fi
}

// The wait before taking the record lock only reads, and is left out.
inline record_from_host() {
  take_record_lock();
  if
  :: atomic { owns -> owns = 0; previous = issued }
     observe();
     do
     :: completed >= previous ->
        atomic { issued = previous + 1; FORGET }
        atomic { complete(previous + 1); previous = 0 }
        break
     :: atomic { completed < previous && health != OPEN -> previous = 0; FORGET } break
     :: completed < previous && health == OPEN && NEWS(previous) -> observe()
     od;
     disown()
  :: else
  fi
}

inline record() {
  take_record_lock();
  if
  :: atomic { owns -> owns = 0; previous = issued }
     if
     :: atomic { last_ticket[me] == previous -> last_ticket[me] = previous + 1 }  // on the same stream
     :: atomic { last_ticket[me] != previous -> last_ticket[me] = previous + 1 }
        observe();
        atomic {
          if
#ifndef FAULT_NO_WAIT_FOR_PREVIOUS
          :: completed < previous -> queue_ungated_wait(previous)
#endif
          :: else
          fi;
          FORGET
        }
     fi;
     atomic { enqueue(WRITE_VALUE + previous + 1) }
     atomic { issued = previous + 1; previous = 0 }
     disown()
  :: else
  fi
}

// Closing

// `is_retired` is one step here. It only reads, by `observe`, and what it waits for stays true.
#define SO_FAR (last_good == UNSETTLED(life) -> TICKET : last_good)
#ifdef FAULT_CLOSE_WHILE_PENDING
#define HAS_PENDING_RECORD false
#else
#define HAS_PENDING_RECORD (last_ticket[me] > SO_FAR)
#endif
#ifdef FAULT_CLOSE_WHILE_BLOCKED
#define HAS_QUEUED_WAIT false
#else
#define HAS_QUEUED_WAIT (highest_word_wait[me] > SO_FAR)
#endif
#ifdef FAULT_CLOSE_UNDRAINED
#define HAS_LEFT_THE_STREAMS true
#else
#define HAS_LEFT_THE_STREAMS (queue[me] == 0)
#endif
#define IS_RETIRED (!HAS_PENDING_RECORD && !HAS_QUEUED_WAIT || HEALTH(status) == BROKEN && HAS_LEFT_THE_STREAMS)

// `left` is both the mark in the holder entry and the message to the daemon.
inline close() {
  IS_RETIRED ->
  last_ticket[me] = (HEALTH(status) == BROKEN && queue[me] == 0 -> 0 : last_ticket[me]);
  left = left | BIT(me)
}

// It makes up to `records` records, and then closes or stays.
proctype Recorder(byte me, how, records) {
  LOCALS; byte previous; bit owns;
  {
    do
    :: atomic { records > 0 && how == ON_STREAM -> records-- } record()
    :: atomic { records > 0 && how == ON_HOST -> records-- } record_from_host()
    :: atomic { close(); records = 0; how = 0 } break
    :: atomic { records = 0; how = 0 } break
    od;
end:
    false
  } unless { atomic { DIES(me); previous = 0; owns = 0; how = 0; records = 0 } }
}

// The daemon

#define HAS_GONE(holders, n) HAS((holders) & (dead | left), n)

inline pick_departed(among) {
  if
  :: HAS_GONE(among, 0) -> holder = 0
  :: HAS_GONE(among, 1) -> holder = 1
  :: HAS_GONE(among, 2) -> holder = 2
  fi
}

bit quarantined;
byte late_writers;

inline leave_event() {
  break_if_unfinished(holder);
  if
#ifdef FAULT_BREAK_UNNOTICED
  :: broke
#else
  :: broke || (HEALTH(status) == BROKEN && !quarantined)
#endif
     atomic { quarantined = 1; late_writers = late_writers | broke << holder; broke = 0 }
     wake()
  :: else ->
     if
     :: HAS(recorders, holder) -> end_without_recorder(in_use & ~BIT(holder))
     :: else
     fi
  fi;
  atomic { in_use = in_use & ~BIT(holder); holder = 0 }
}

inline tick() {
#ifdef FAULT_RELEASE_ONCE
  false
#else
  quarantined && TICKET != RELEASE -> release_streams()
#endif
}
