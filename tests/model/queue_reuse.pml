// A producer puts three items through two nodes. Of its two consumers one may die, and anyone may stop for good
// at any step.
//
// FAULT_PUBLISH_BEFORE_WRITE    no_torn_item         A producer publishes, and then copies.
// FAULT_TAIL_NOT_RECHECKED      no_stranded_item     A helper goes by the low bit of an old tail.
// FAULT_TAKEN_NOT_RECHECKED     no_stranded_item     A consumer trusts a node that has been reused.
// FAULT_CLAIM_IGNORES_NUMBER    producer_order       A consumer claims whatever its node now offers.
// FAULT_DEAD_CLAIM_NOT_COUNTED  no_held_place        A producer reuses a node that does not count as taken.
// FAULT_LIVE_CLAIM_RECLAIMED    no_overwritten_read  A producer takes a stopped consumer for a dead one.
#define ENTRIES 1
#define NODES 2
#define MAX_ITEMS 0
#define DROPS_SEGMENTS 0
#define CONSUMER_MAY_DIE true

#include "queue_rules.inc"

init {
  atomic { run Producer(0, 0, 3); run Consumer(0, false); run Consumer(1, false) }
}
