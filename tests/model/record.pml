// Two recorders, either of which may die at any step, and a stream blocked on the second ticket.
//
// FAULT_NO_WAIT_FOR_PREVIOUS      no_false_success   A record does not wait for the one on another stream.
// FAULT_RELEASE_BEFORE_LAST_GOOD  tickets_stay_good  A break stores the release value first.
// FAULT_LAST_GOOD_REWRITTEN       no_false_success   `last_good` is not write-once.
// FAULT_OWNER_IGNORED             no_hang            A death inside `record` does not break the event.
// FAULT_RELEASE_ONCE              no_hang            The daemon does not repeat the release.
// FAULT_JOIN_UNCOUNTED            tickets_stay_good  A join leaves an open status as it was.
#include "actors.inc"

proctype Daemon() {
  LOCALS; byte holder;
end:
  do
  :: atomic { pick_departed(in_use) } leave_event()
  :: tick()
  od
}

init {
  atomic {
    in_use = 7;
    recorders = 1;
    run Daemon();
    run Stream(0);
    run Stream(1);
    run Stream(2);
    run Recorder(0, ON_STREAM, 1);
    if
    :: run Recorder(1, ON_STREAM, 1)
    :: run Recorder(1, ON_HOST, 1)
    fi;
    run Blocker(2, 2)
  }
}
