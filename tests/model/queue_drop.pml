// A producer closes or dies. The daemon drops its segment, and gives the entry to another producer, while two
// consumers are still looking at it. Anyone may stop for good at any step.
//
// FAULT_BUFFER_NOT_RECHECKED  no_stranded_item  A consumer trusts a node of a segment that has gone.
// FAULT_DROP_DOES_NOT_SETTLE  no_stranded_item  The daemon misses a dead producer's last item.
#define ENTRIES 1
#define NODES 2
#define MAX_ITEMS 0
#define DROPS_SEGMENTS 1
#define CONSUMER_MAY_DIE false

#include "queue_rules.inc"

proctype Daemon() {
  byte seen, short_count, count;
  HAS(closed, 0);
  do
  ::
#ifndef FAULT_DROP_DOES_NOT_SETTLE
     SETTLE_TAIL(seen = 0);
#endif
     count = taken[0];
     if
     :: atomic { count >= published[0] -> count = 0; break }
     :: atomic { else -> count = 0 }
     fi
  od;
  atomic { CHECK(no_stranded_item, waiting == 0); buffer[0] = 0 }
  run Producer(1, 0, 1)
}

init {
  atomic { run Daemon(); run Producer(0, 0, 1); run Consumer(0, true); run Consumer(1, false) }
}
