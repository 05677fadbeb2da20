// A poller waits for a ticket on a bell, while two recorders record or die and the daemon sees to the deaths.
// The poller's backstop is left out, so every lost ring is a hang.
//
// FAULT_MARK_BEFORE_BIT      no_hang  A poller marks the epoch, and only then sets its bit.
// FAULT_BELL_READ_LATE       no_hang  A poller reads the bell after it has looked.
// FAULT_QUIET_BY_EPOCH       no_hang  A poller skips an event whose epoch is the same, though its bit has gone.
// FAULT_DEATH_RINGS_BY_BITS  no_hang  A death rings only the bells whose bits are set.
#include "common.inc"

byte issued, epoch, bell, unnoticed;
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
       if :: taken -> bell++ :: else fi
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
#ifdef FAULT_DEATH_RINGS_BY_BITS
     if :: listening -> bell++ :: else fi
#else
     if :: ever_listened -> bell++ :: else fi
#endif
  od
}

// Some other event that the poller, or another process, listens to.
active proctype Neighbour() {
  if :: bell++ :: skip fi
}

proctype Poller(byte ticket) {
  byte rings, armed_at = 255;
  do
  :: rings = bell;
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
#ifdef FAULT_BELL_READ_LATE
     rings = bell;
#endif
sleep:
     bell != rings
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
