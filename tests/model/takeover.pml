// The daemon dies at any step, even half way through a break, and holders that may die too take over.
//
// FAULT_TRUST_THE_BREAKER     no_hang  A holder leaves a broken event to whoever broke it.
// FAULT_SHARED_LIST           no_hang  The first holder to notice a departure removes the entry for all.
// FAULT_HOLDER_RELEASES_ONCE  no_hang  A holder does not repeat the release.
// FAULT_CLOSE_WHILE_BLOCKED   no_hang  A close retires while the holder's stream waits for a pending ticket.
// FAULT_CLOSE_UNDRAINED       no_hang  A close of a broken event retires before the stream has passed its wait.
#include "peer_monitor.inc"

init {
  atomic {
    in_use = 7;
    recorders = 1;
    run Stream(0);
    run Stream(1);
    run Stream(2);
    if
    // Another recorder's write undoes the release while the last holder closes.
    :: dead = BIT(DAEMON);
       run Recorder(0, ON_STREAM, 1); run Recorder(1, ON_STREAM, 1); run Blocker(2, 2); run EventMonitor(2, CLOSES)
    // The daemon dies at any step.
    :: run Daemon(); run Recorder(0, ON_STREAM, 1); run Blocker(2, 1); run EventMonitor(2, CLOSES)
    :: run Daemon(); run Recorder(0, ON_STREAM, 1); run Waiter(2, 1, COMPLETED); run EventMonitor(2, STAYS)
    // Two holders see to one departure, and one of them dies at any step.
    :: dead = BIT(DAEMON);
       run Recorder(0, ON_STREAM, 1); run EventMonitor(1, STAYS); run Blocker(2, 1); run EventMonitor(2, CLOSES)
    :: dead = BIT(DAEMON);
       run Recorder(0, ON_HOST, 1); run EventMonitor(1, STAYS); run Waiter(2, 1, ISSUED); run EventMonitor(2, STAYS)
    // One holder sees to two departures.
    :: dead = BIT(DAEMON);
       run Recorder(0, ON_STREAM, 1); run Recorder(1, ON_STREAM, 1); run Blocker(2, 2); run EventMonitor(2, STAYS)
    fi
  }
}
