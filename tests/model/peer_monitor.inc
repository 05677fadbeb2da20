// A daemon that may die at any step, and client/event/monitor/peer_monitor.cpp, with which the holders carry on.
#include "actors.inc"

bit told_broken;  // a recorder has sent word that it broke the event itself

proctype Daemon() {
  LOCALS; byte holder;
  {
end:
    do
    :: atomic { pick_departed(in_use) } leave_event()
    :: atomic { told_broken -> told_broken = 0; quarantined = 1 } wake()
    :: tick()
    od
  } unless { atomic { DIES(DAEMON); holder = 0; quarantined = 0; late_writers = 0 } }
}

#ifdef FAULT_TRUST_THE_BREAKER
#define STILL_WATCHES (HEALTH(status) != BROKEN)
#else
#define STILL_WATCHES true
#endif

inline handle_departure() {
#ifdef FAULT_SHARED_LIST
  in_use = in_use & ~BIT(holder);
#endif
  break_if_unfinished(holder);
  if
  :: atomic { broke -> broke = 0; holder = 0 }
  :: atomic { !broke && HEALTH(status) != OPEN -> holder = 0 } wake()
  :: atomic { !broke && HEALTH(status) == OPEN -> holder = 0 } end_without_recorder(holders)
  fi
}

#ifdef FAULT_SHARED_LIST
#define LISTED (holders & in_use)
#else
#define LISTED holders
#endif

#define IS_DUE(n) (STILL_WATCHES && HAS_GONE(LISTED, n) && (HAS(recorders, n) || owner == n + 1))

#define STAYS 0
#define CLOSES 1  // once its stream is blocked

// A holder's background thread. The parts of a round may come in any order here, which includes the code's.
// Orphaning is left out, as every event here has a recorder. So are the wakes outside `handle_departure`.
proctype EventMonitor(byte me; bit closes) {
  LOCALS; byte holder, holders; bit monitors_peers;
  {
end:
    do
    :: atomic { !monitors_peers && HAS(dead, DAEMON) -> monitors_peers = 1; holders = in_use }
    :: atomic {
         if
         :: IS_DUE(0) -> holder = 0
         :: IS_DUE(1) -> holder = 1
         fi;
         holders = holders & ~BIT(holder)
       }
       handle_departure()
#ifndef FAULT_HOLDER_RELEASES_ONCE
    :: STILL_WATCHES && monitors_peers && HEALTH(status) == BROKEN && TICKET != RELEASE -> release_streams()
#endif
    :: atomic { closes && blocked && IS_RETIRED -> close(); holders = 0 } break
    od
  } unless { atomic { DIES(me); holder = 0; holders = 0; monitors_peers = 0 } }
}
