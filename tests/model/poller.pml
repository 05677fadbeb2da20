// A poller waits for a ticket on a futex, while two recorders record or die and the daemon sees to the deaths.
// The poller's backstop is left out, so every lost wake-up is a hang.
//
// FAULT_MARK_BEFORE_BIT      no_hang  A poller marks the epoch, and only then sets its bit.
// FAULT_FUTEX_READ_LATE      no_hang  A poller reads the futex after it has looked.
// FAULT_QUIET_BY_EPOCH       no_hang  A poller skips an event whose epoch is the same, though its bit has gone.
// FAULT_DEATH_WAKES_BY_BITS  no_hang  A death wakes only the futexes whose bits are set.
#include "common.inc"

byte issued, epoch, futex, unnoticed;
bit listening, ever_listened, ended;

// Taking the owner word is left out: its only effect here is that tickets are issued one at a time.
proctype Recorder(byte me) {
  bit taken;
  {
    issued++;
    if
    :: epoch % 2 == 1 ->
       epoch = (epoch | 1) + 1;
       atomic { taken = listening; listening = 0 }
       if :: taken -> futex++ :: else fi
    :: else
    fi
  } unless { atomic { kill[me] ? _; unnoticed++ } }
}

// A recorder that has finished stays, so the event ends only for a ticket that a dead one would have issued.
proctype Daemon() {
  byte seen;
end:
  do
  :: unnoticed > seen ->
     seen++;
     ended = 1;
     epoch = epoch + 2;
#ifdef FAULT_DEATH_WAKES_BY_BITS
     if :: listening -> futex++ :: else fi
#else
     if :: ever_listened -> futex++ :: else fi
#endif
  od
}

// Some other event that the poller, or another process, listens to.
active proctype OtherEvent() {
  if :: futex++ :: skip fi
}

proctype Poller(byte ticket) {
  byte wakes_seen, armed_at = 255;
  do
  :: wakes_seen = futex;
     if
#ifdef FAULT_QUIET_BY_EPOCH
     :: true ->
#else
     :: listening ->
#endif
        if :: epoch == armed_at -> goto sleep :: else fi
     :: else
     fi;
     ever_listened = 1;
#ifdef FAULT_MARK_BEFORE_BIT
     atomic { epoch = epoch | 1; armed_at = epoch }
     listening = 1;
#else
     listening = 1;
     atomic { epoch = epoch | 1; armed_at = epoch }
#endif
     if :: issued >= ticket || ended -> break :: else fi;
#ifdef FAULT_FUTEX_READ_LATE
     wakes_seen = futex;
#endif
sleep:
     futex != wakes_seen
  od
}

init {
  atomic {
    run Daemon();
    run Recorder(0);
    run Recorder(1);
    if :: run Poller(1) :: run Poller(2) fi
  }
}
