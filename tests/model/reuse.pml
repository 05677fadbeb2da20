// Two lives of one slot. In the first, a recorder closes or dies, and a holder closes with a stream blocked or
// a thread in the middle of a reading. In the second, a new recorder records or dies.
//
// FAULT_CLOSE_WHILE_PENDING  close_breaks_nothing  A close retires with a record pending.
// FAULT_NO_QUARANTINE        no_stray_write        A broken slot is free once nobody holds it.
// FAULT_FORKS_FORGOTTEN      no_stray_write        The quarantine ends with the recorder, though its child lives.
// FAULT_ONE_UNSETTLED_VALUE  no_stray_write        An unsettled `last_good` looks the same in every life.
// FAULT_RESET_COMPLETED      no_hang               A new life zeroes the completed word.
#include "actors.inc"

#if defined(FAULT_NO_QUARANTINE)
#define QUARANTINE_IS_OVER true
#elif defined(FAULT_FORKS_FORGOTTEN)
#define QUARANTINE_IS_OVER ((late_writers & ~dead) == 0)
#else
#define QUARANTINE_IS_OVER ALL_STOPPED(late_writers)
#endif

// It spins without counting as a call, so the event can be closed under it.
proctype StalledReader() {
  LOCALS;
  observe();
  atomic { FORGET }
}

proctype Closer(byte me; bit after_block) {
  byte life;
end:
  atomic { blocked == after_block && IS_RETIRED -> close() }
}

proctype Daemon() {
  LOCALS; byte holder;
end:
  do
  :: atomic { pick_departed(in_use) } leave_event()
  :: tick()
  :: quarantined && in_use == 0 && QUARANTINE_IS_OVER ->
     release_streams();
     atomic { quarantined = 0; late_writers = 0 }
  :: !quarantined && in_use == 0 && life == 0 ->
     begin(1);
     atomic { life = 1; in_use = BIT(1); recorders = BIT(1); run Recorder(1, ON_HOST, 1) }
  od
}

init {
  atomic {
    in_use = 5;
    recorders = 1;
    run Daemon();
    run Stream(0);
    run Stream(2);
    run Recorder(0, ON_STREAM, 1);
    if
    :: run StalledReader(); run Closer(2, false)
    :: run Blocker(2, 1); run Closer(2, true)
    fi
  }
}
