// A recorder loses its CUDA context and breaks the event itself. It and the daemon may die at any step.
//
// FAULT_NO_OWN_BREAK     no_hang  A recorder that has lost its context does nothing.
// FAULT_BREAK_UNNOTICED  no_hang  The daemon repeats the release only after a break of its own.
#include "peer_monitor.inc"

proctype FailingRecorder(byte me) {
  LOCALS; byte previous; bit owns;
  {
    record();
    if
    :: queue[me] = 0;  // with or without a record pending
#ifndef FAULT_NO_OWN_BREAK
       break_for_good();
#ifndef FAULT_BREAK_UNNOTICED
       told_broken = 1
#endif
#endif
    :: skip
    fi;
    if
    :: atomic { close() }
    :: skip
    fi;
end:
    false
  } unless { atomic { DIES(me); previous = 0; owns = 0 } }
}

// Another recorder's write may land after the break.
inline recorded_earlier(me) {
  recorders = recorders | BIT(me);
  last_ticket[me] = 1;
  queue[me] = WRITE_VALUE + 1;
  issued = 1
}

init {
  atomic {
    in_use = 7;
    recorders = 1;
    run Daemon();
    run Stream(0);
    run Stream(1);
    run Stream(2);
    run FailingRecorder(0);
    if
    :: run Blocker(2, 1); run EventMonitor(2, CLOSES)
    :: run Waiter(2, 2, COMPLETED); run EventMonitor(2, STAYS)
    :: recorded_earlier(1); run Blocker(2, 2); run EventMonitor(2, STAYS)
    fi
  }
}
