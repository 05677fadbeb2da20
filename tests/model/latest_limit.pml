// A `latest` channel with just enough slots for one consumer to hold two messages and the other one. Neither
// may be told that it is at the limit. That takes five slots, so here nobody dies and there are no streams.
//
// FAULT_COUNT_ONCE  no_false_limit  A consumer trusts a count that met another's loan in two slots.
#define SLOTS 5
#define MESSAGES 4
#define RECEIVES 2
#define MOST_HELD (me == 0 -> 2 : 1)
#define MORTAL false
#define ON_STREAMS false
#define HAS_ENOUGH_SLOTS

#include "latest_slots.inc"
