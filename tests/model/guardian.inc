// A daemon that may die at any step, and client/guardian.cpp, with which the holders carry on.
#include "actors.inc"

bit told_broken;  // a recorder has sent word that it broke the event itself

proctype Daemon() {
  LOCALS; byte seat;
  {
end:
    do
    :: atomic { pick_leaver(in_use) } leave_event()
    :: atomic { told_broken -> told_broken = 0; quarantined = 1 } wake()
    :: tick()
    od
  } unless { atomic { DIES(DAEMON); seat = 0; quarantined = 0; late_writers = 0 } }
}

#ifdef FAULT_TRUST_THE_BREAKER
#define STILL_WATCHES (HEALTH(status) != BROKEN)
#else
#define STILL_WATCHES true
#endif

inline see_off() {
#ifdef FAULT_SHARED_LIST
  in_use = in_use & ~BIT(seat);
#endif
  break_if_unfinished(seat);
  if
  :: atomic { broke -> broke = 0; seat = 0 }
  :: atomic { !broke && HEALTH(status) != OPEN -> seat = 0 } wake()
  :: atomic { !broke && HEALTH(status) == OPEN -> seat = 0 } end_without_recorder(seats)
  fi
}

#ifdef FAULT_SHARED_LIST
#define LISTED (seats & in_use)
#else
#define LISTED seats
#endif

#define IS_DUE(n) (STILL_WATCHES && HAS_GONE(LISTED, n) && (HAS(recorders, n) || owner == n + 1))

#define STAYS 0
#define CLOSES 1  // once its stream is blocked

// A holder's background thread. The parts of a round may come in any order here, which includes the code's.
// Orphaning is left out, as every event here has a recorder. So are the wakes outside `see_off`.
proctype Watcher(byte me; bit closes) {
  LOCALS; byte seat, seats; bit guarding;
  {
end:
    do
    :: atomic { !guarding && HAS(dead, DAEMON) -> guarding = 1; seats = in_use }
    :: atomic {
         if
         :: IS_DUE(0) -> seat = 0
         :: IS_DUE(1) -> seat = 1
         fi;
         seats = seats & ~BIT(seat)
       }
       see_off()
#ifndef FAULT_HOLDER_RELEASES_ONCE
    :: STILL_WATCHES && guarding && HEALTH(status) == BROKEN && TICKET != RELEASE -> release_streams()
#endif
    :: atomic { closes && blocked && RETIRED -> close(); seats = 0 } break
    od
  } unless { atomic { DIES(me); seat = 0; seats = 0; guarding = 0 } }
}
