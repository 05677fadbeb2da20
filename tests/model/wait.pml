// A thread in `synchronize` or `block`, step by step, while recorders record, close or die.
//
// FAULT_STATUS_BEFORE_WORD    tickets_stay_good  A reader takes the status first, and so trusts a late write.
// FAULT_NO_SECOND_READ        tickets_stay_good  A reader of an ended event keeps the word that it read first.
// FAULT_LAST_GOOD_STORED      tickets_stay_good  `last_good` is tested and then stored, not exchanged.
// FAULT_LOOK_BEFORE_ANNOUNCE  no_hang            A sleeper looks, and then marks the epoch.
// FAULT_WAKE_ONLY_ON_CHANGE   no_hang            A recorder's departure wakes nobody if another remains.
// FAULT_ANY_WAKE_UNMARKS      no_hang            A holder that is no recorder clears the mark, and dies.
#include "actors.inc"

proctype Daemon() {
  LOCALS; byte holder;
end:
  do
  :: atomic { pick_departed(in_use) } leave_event()
  :: tick()
  od
}

// A holder that records nothing closes while another of its threads is in a call.
proctype Closer(byte me) {
  LOCALS;
  { wake(); atomic { close() } } unless { atomic { DIES(me) } }
}

init {
  atomic {
    in_use = 7;
    recorders = 1;
    run Daemon();
    run Stream(0);
    run Stream(2);
    if
    :: run Recorder(0, ON_HOST, 1); run Closer(1); run Waiter(2, 1, COMPLETED)
    :: run Recorder(0, ON_STREAM, 2); run Waiter(2, 2, COMPLETED)
    :: run Recorder(0, ON_STREAM, 2); run Waiter(2, 2, ISSUED)
    :: run Recorder(0, ON_HOST, 2); run Waiter(2, 2, COMPLETED)
    :: run Recorder(0, ON_HOST, 0); run Recorder(1, ON_HOST, 1); run Waiter(2, 1, COMPLETED)
    fi
  }
}
