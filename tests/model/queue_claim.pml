// Two consumers race for the items of two producers. Anyone may stop for good at any step.
//
// FAULT_CLAIM_BY_STORE     taken_once     A consumer claims an item that another has.
// FAULT_GET_DOES_NOT_HELP  no_held_place  A consumer does not count the item that another has claimed.
#define ENTRIES 2
#define NODES 2
#define MAX_ITEMS 0
#define DROPS_SEGMENTS 0
#define CONSUMER_MAY_DIE false

#include "queue_rules.inc"

init {
  atomic { run Producer(0, 0, 1); run Producer(1, 1, 1); run Consumer(0, true); run Consumer(1, false) }
}
