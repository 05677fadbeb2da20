// A process queues a wait, work that reads the data, and a record of its own. The recorder that it waits for
// and the daemon may die at any step, and the process may ask, be told by a callback, or never find out.
// This is proto/gate.hpp, `release_streams`, and in client/event/, monitor/broken_wait_monitor.cpp and
// `queue_gated_wait` of stream_waiter.cpp.
//
// FAULT_RELEASE_BEFORE_GATES  no_untold_work    A breaker releases the streams, and then closes the gates.
// FAULT_NO_LOOK_AFTER_ARMING  no_untold_work    A waiter does not look at the event again once its gate is armed.
// FAULT_GATE_STOPS_ALL        no_hang           A closed gate also stops waits for good tickets.
// FAULT_CLOSE_BY_STORE        no_hang           A breaker that has stalled closes a gate that was opened since.
// FAULT_UNTOLD_NOT_ENDED      no_hang           A process that is never told is left as it is.
// FAULT_TOLD_IS_ENDED         only_untold_ends  The monitor does not ask whether the process has been told.
// FAULT_OPEN_BEFORE_BREAKING  no_false_success  The gate opens before the records behind it are broken.
// FAULT_RECORD_NOT_CHECKED    no_false_success  A thread records after a callback has let its work run.
// FAULT_CHECK_BEFORE_TICKET   no_false_success  A record checks for that, and then puts its ticket in its entry.
#include "common.inc"

#define RECORDER 0
#define DAEMON 1
#define TICKETS 2
#define UNSETTLED 9
#define RELEASE 10
#define OPEN 20
#define ARMED 30

byte word, last_good = UNSETTLED, gate;
bit broken, has_gates;

byte ticket;  // that the process waits for
bit noted, told, raised, released, ended, locked;
bit queued_wait, queued_record, thread_done;

// Its own event.
bit own_ticket, own_broken;

#define IS_BAD (last_good != UNSETTLED && ticket > last_good)

active proctype RecordersStream() {
end:
  do
  :: atomic { word < TICKETS -> word++ }
  :: atomic { kill[RECORDER] ? _; dead = BIT(RECORDER); break }
  od
}

inline settle() {
  last_good = (last_good == UNSETTLED -> word : last_good)
}

#ifdef FAULT_GATE_STOPS_ALL
#define CLOSED 0
#else
#define CLOSED last_good
#endif

inline close_gate() {
  if
  :: has_gates ->
     seen = gate;
#ifdef FAULT_CLOSE_BY_STORE
     atomic { gate = (seen == ARMED -> CLOSED : gate); seen = 0 }
#else
     atomic { gate = (seen == ARMED && gate == seen -> CLOSED : gate); seen = 0 }
#endif
  :: else
  fi
}

// The daemon, and the process's own `PeerMonitor`, which may start while the daemon is still at work.
proctype Breaker(byte me) {
  byte seen;
end:
  {
    atomic { HAS(dead, RECORDER) && (broken || word < TICKETS) -> broken = 1 }
    settle();
    if
    :: word == RELEASE
    :: else ->
#ifdef FAULT_RELEASE_BEFORE_GATES
       word = RELEASE; close_gate()
#else
       close_gate(); word = RELEASE
#endif
    fi
  } unless { atomic { kill[me] ? _; seen = 0 } }
}

// `release_locked`, if the wait is a broken one.
inline tell(in_its_thread) {
  atomic { !locked -> locked = 1; settle(); told = 1; raised = raised | in_its_thread }
  if
  :: atomic { noted && IS_BAD && !released -> released = 1 }
#ifdef FAULT_OPEN_BEFORE_BREAKING
     gate = OPEN; own_broken = own_broken | own_ticket
#else
     own_broken = own_broken | own_ticket; gate = OPEN
#endif
  :: else
  fi;
  locked = 0
}

inline look() {
  if
  :: atomic { broken -> settle() }
     if
     :: IS_BAD -> tell(1)
     :: else
     fi;
     goto done
  :: else
  fi
}

inline check_record() {
#ifndef FAULT_RECORD_NOT_CHECKED
  if
  :: atomic { !locked && released && !raised -> own_broken = 1; raised = 1; goto done }
  :: !locked && !released
  fi
#else
  skip
#endif
}

proctype Thread() {
  look();
  noted = 1; has_gates = 1; gate = ARMED;
#ifndef FAULT_NO_LOOK_AFTER_ARMING
  look();
#endif
  queued_wait = 1;
#ifdef FAULT_CHECK_BEFORE_TICKET
  check_record(); own_ticket = 1;
#else
  own_ticket = 1; check_record();
#endif
  queued_record = 1;
  if
  :: look()
  :: skip
  fi;
done:
  thread_done = 1
}

proctype Callback() {
end:
  broken;
  tell(0)
}

proctype Stream() {
  bit has_bad_data;
  {
    if
    :: queued_wait
    :: thread_done && !queued_wait -> goto done
    fi;
    word >= ticket;
    gate >= ticket;
    atomic { has_bad_data = IS_BAD; CHECK(no_untold_work, !has_bad_data || told) }
    if
    :: atomic { queued_record -> CHECK(no_false_success, !has_bad_data || own_broken) }
    :: thread_done && !queued_record
    fi;
done:
    skip
  } unless { ended }
}

// Its 4 s are a time in which nothing else can happen.
proctype BrokenWaitMonitor() {
#ifdef FAULT_TOLD_IS_ENDED
end:
  atomic { timeout && noted && IS_BAD -> CHECK(only_untold_ends, !told); ended = 1 }
#elif !defined(FAULT_UNTOLD_NOT_ENDED)
end:
  atomic { timeout && noted && IS_BAD && !released -> CHECK(only_untold_ends, !told); ended = 1 }
#else
  skip
#endif
}

init {
  atomic {
    select (ticket : 1 .. TICKETS);
    run Breaker(DAEMON);
    run Breaker(2);
    run Thread();
    run Stream();
    run BrokenWaitMonitor();
    if
    :: run Callback()
    :: skip
    fi
  }
}
