// Two producers race to put into a bounded queue, while a consumer scans it. Anyone may stop for good at any
// step.
//
// FAULT_PUBLISH_BY_STORE     no_stranded_item  A producer stores the tail.
// FAULT_LIMIT_CHECKED_ONCE   within_limit      A producer that has lost a race does not check the limit again.
// FAULT_PUT_DOES_NOT_HELP    no_stranded_item  A producer moves the tail past an item that its entry lacks.
// FAULT_GET_DOES_NOT_SETTLE  no_stranded_item  A consumer does not count the newest item for its producer.
// FAULT_SCAN_NOT_BOUNDED     put_order         A scan takes an item that was put after it began.
#define ENTRIES 2
#define NODES 2
#define MAX_ITEMS 2
#define DROPS_SEGMENTS 0
#define CONSUMER_MAY_DIE false

#include "queue_rules.inc"

init {
  atomic { run Producer(0, 0, 2); run Producer(1, 1, 1); run Consumer(1, false) }
}
