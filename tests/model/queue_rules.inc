// The rules of a queue: proto/queue.cpp, `QueueStore::drop_drained_segments`, and in client/queue/, the scan in
// queue_consumer.cpp and the reuse of nodes in segment_writer.cpp. Each producer has one segment, and a node
// stands for its item's bytes too. GPU data and sleeping are left out.
//
// Every check is made by the process that takes the step, whatever the others have yet to do. So each holds
// when any of them stops for good, and only a death that somebody notices needs the Killer.
#define MAY_HANG false  // consumers look for ever
#include "common.inc"

// What the Killer calls producer 0 and consumer 0.
#define MORTAL_PRODUCER 0
#define MORTAL_CONSUMER 1

byte tail;
#define TAIL(number, entry, count) ((number) << 2 | (entry) << 1 | ((count) & 1))
#define NUMBER(word) ((word) >> 2)
#define ENTRY(word) ((word) >> 1 & 1)

byte buffer[2], published[2], taken[2];  // of each entry; a buffer is its producer plus 1
#define TAKEN (taken[0] + taken[1])

#define FREE 0
#define CLAIMED 64  // plus the consumer; an offered node has its item's number
#define IS_OFFERED(word) ((word) != FREE && (word) < CLAIMED)
byte state[2 * NODES], content[2 * NODES];
#define NODE(its_buffer, count) (((its_buffer) - 1) * NODES + (count) % NODES)

byte closed;  // the producers that have let go of their segments

// Only for the checks. Producer 0 has items 1 to 3, and producer 1 has those from 4.
#define FIRST_ITEM(producer) (1 + 3 * (producer))
#define ITEMS_OF(producer) (7 << FIRST_ITEM(producer))
byte waiting, delivered, returned;  // sets of items
byte put_after[7];                  // the waiting items whose puts had returned when this one's began
byte claims;

// A compare-and-swap.
#define ADD_ONE(word, expected) word = (word == (expected) -> word + 1 : word)
#define COUNT_AS_TAKEN(entry, count) ADD_ONE(taken[entry], count)

#ifdef FAULT_TAIL_NOT_RECHECKED
#define TAIL_IS_SAME true
#else
#define TAIL_IS_SAME (tail == seen)
#endif

// Leaves the tail in `seen` for `then`, which touches only locals. As a step of its own it would add states.
#define SETTLE_TAIL(then) \
  seen = tail; \
  if \
  :: atomic { (published[ENTRY(seen)] & 1) != (seen & 1) -> short_count = published[ENTRY(seen)] } \
     if \
     :: TAIL_IS_SAME -> atomic { ADD_ONE(published[ENTRY(seen)], short_count); short_count = 0; then } \
     :: atomic { else -> short_count = 0; then } \
     fi \
  :: atomic { else -> then } \
  fi

#ifdef FAULT_LIMIT_CHECKED_ONCE
#define HAS_LIMIT (state[OWN_NODE] == FREE)
#else
#define HAS_LIMIT (MAX_ITEMS != 0)
#endif
#define SEEMS_FULL (HAS_LIMIT && NUMBER(seen) - known_taken >= MAX_ITEMS)
#define OWN_NODE NODE(me + 1, count)
#define OLDEST_STATE state[NODE(me + 1, reclaimed)]

#ifdef FAULT_LIVE_CLAIM_RECLAIMED
#define IS_ABANDONED (OLDEST_STATE >= CLAIMED)
#else
#define IS_ABANDONED (OLDEST_STATE == CLAIMED && HAS(dead, MORTAL_CONSUMER))
#endif

inline make_room() {
  if
  :: count - reclaimed < NODES
  :: atomic { count - reclaimed == NODES && OLDEST_STATE == FREE -> reclaimed++ }
  :: count - reclaimed == NODES && IS_ABANDONED ->
     atomic {
#ifndef FAULT_DEAD_CLAIM_NOT_COUNTED
       COUNT_AS_TAKEN(entry, reclaimed);
#endif
       reclaimed++
     }
  fi
}

#ifdef FAULT_PUBLISH_BY_STORE
#define SWAP_SUCCEEDS true
#else
#define SWAP_SUCCEEDS (tail == seen)
#endif

inline publish() {
retry:
  do
  ::
#ifdef FAULT_PUT_DOES_NOT_HELP
     seen = tail;
#else
     SETTLE_TAIL(skip);
#endif
     if
     :: atomic { SEEMS_FULL -> known_taken = taken[1] }
        atomic {
          known_taken = known_taken + taken[0];
          if
          :: SEEMS_FULL -> seen = 0; goto retry
          :: else
          fi
        }
        state[OWN_NODE] = NUMBER(seen) + 1
     :: atomic { else -> state[OWN_NODE] = NUMBER(seen) + 1 }
     fi;
     if
     :: atomic {
          SWAP_SUCCEEDS -> tail = TAIL(NUMBER(seen) + 1, entry, count + 1); seen = 0;
          waiting = waiting | BIT(item);
          CHECK(within_limit, MAX_ITEMS == 0 || NUMBER(tail) - claims <= MAX_ITEMS);
          break
        }
     :: atomic { else -> seen = 0 }
     fi
  od
}

proctype Producer(byte me, entry, items) {
  byte item = FIRST_ITEM(me), count, reclaimed, known_taken, seen, short_count;
  {
    atomic { buffer[entry] = me + 1; count = published[entry]; reclaimed = count }
    do
    :: atomic { item == FIRST_ITEM(me) + items -> break }
    :: atomic { item != FIRST_ITEM(me) + items -> put_after[item] = returned & waiting; make_room() }
#ifdef FAULT_PUBLISH_BEFORE_WRITE
       publish();
       content[OWN_NODE] = item;
#else
       content[OWN_NODE] = item;
       publish();
#endif
       atomic { ADD_ONE(published[entry], count); returned = returned | BIT(item); count++; item++ }
    od
  } unless { atomic { kill[(DROPS_SEGMENTS && me == 0 -> MORTAL_PRODUCER : 2)] ? _ } }
  atomic {
    closed = closed | BIT(me);
    item = 0; count = 0; reclaimed = 0; known_taken = 0; seen = 0; short_count = 0
  }
}

#ifdef FAULT_BUFFER_NOT_RECHECKED
#define BUFFER_IS_SAME true
#else
#define BUFFER_IS_SAME (buffer[entry] == opened[entry])
#endif

#ifdef FAULT_TAKEN_NOT_RECHECKED
#define TAKEN_IS_SAME true
#else
#define TAKEN_IS_SAME (taken[entry] == count)
#endif

#ifdef FAULT_SCAN_NOT_BOUNDED
#define BOUND CLAIMED
#else
#define BOUND (newest + 1)
#endif

inline next_entry(head_number) {
  least[entry] = head_number;
  if
  :: least[entry] < oldest -> oldest = least[entry]; head_entry = entry; head_count = count
  :: else
  fi;
  entry++; count = 0; word = 0;
  goto scan
}

// `QueueState::head_of` from its first `count`, and what the scan makes of the answer.
inline look_at_head() {
  do
  :: if
     :: atomic { count >= published[entry] -> next_entry(BOUND) }
     :: else
     fi;
     word = state[NODE(opened[entry], count)];
#if DROPS_SEGMENTS
     if
     :: atomic { !BUFFER_IS_SAME -> next_entry(BOUND) }
     :: else
     fi;
#endif
     if
     :: atomic { TAKEN_IS_SAME && IS_OFFERED(word) -> next_entry(word) }
     :: atomic { TAKEN_IS_SAME && !IS_OFFERED(word) -> word = 0 }
#ifdef FAULT_GET_DOES_NOT_HELP
        atomic { next_entry(BOUND) }
#else
        atomic { COUNT_AS_TAKEN(entry, count); count = 0 }
        count = taken[entry]
#endif
     :: atomic { !TAKEN_IS_SAME -> word = 0; count = taken[entry] }
     fi
  od
}

#define MUST_LOOK (entry < ENTRIES && least[entry] < oldest)
#define HEAD NODE(opened[head_entry], head_count)
#if defined(FAULT_CLAIM_BY_STORE)
#define CLAIM_SUCCEEDS true
#elif defined(FAULT_CLAIM_IGNORES_NUMBER)
#define CLAIM_SUCCEEDS IS_OFFERED(state[HEAD])
#else
#define CLAIM_SUCCEEDS (state[HEAD] == oldest)
#endif

inline check_claim() {
  CHECK(taken_once, !HAS(delivered, item));
  CHECK(no_torn_item, HAS(waiting | delivered, item));
  CHECK(producer_order, (waiting & ITEMS_OF(opened[head_entry] - 1) & (BIT(item) - 1)) == 0);
  CHECK(put_order, (waiting & put_after[item]) == 0);
  waiting = waiting & ~BIT(item); delivered = delivered | BIT(item); put_after[item] = 0; claims++
}

#define BEGIN_SCAN newest = NUMBER(seen); oldest = BOUND; seen = 0

inline end_look() {
  newest = 0; oldest = 0; entry = 0; head_entry = 0; head_count = 0; item = 0
}

proctype Consumer(byte me; bit gets_once) {
  byte opened[2], least[2];
  byte seen, short_count, newest, oldest, entry, count, word, head_entry, head_count, item;
  {
    atomic { opened[0] = (DROPS_SEGMENTS -> 0 : 1); opened[1] = (DROPS_SEGMENTS -> 0 : 2) }
look:
#ifdef FAULT_GET_DOES_NOT_SETTLE
    atomic { seen = tail; BEGIN_SCAN }
#else
    SETTLE_TAIL(BEGIN_SCAN);
#endif
scan:
    if
    :: atomic { entry < ENTRIES && least[entry] >= oldest -> entry++; goto scan }
#if DROPS_SEGMENTS
    :: atomic { MUST_LOOK && buffer[entry] == 0 -> next_entry(BOUND) }
    :: atomic {
         MUST_LOOK && buffer[entry] != 0 && buffer[entry] != opened[entry] ->
         opened[entry] = buffer[entry]; end_look();
         goto look
       }
    :: MUST_LOOK && buffer[entry] != 0 && buffer[entry] == opened[entry] ->
       count = taken[entry];
       look_at_head()
#else
    :: atomic { MUST_LOOK -> count = taken[entry] } look_at_head()
#endif
    :: atomic {
         entry == ENTRIES && oldest == BOUND ->
         // It found nothing, so all that was put before it began must be claimed, and count as taken.
         CHECK(no_stranded_item, claims >= newest);
         CHECK(no_held_place, claims < newest || TAKEN >= newest);
         end_look();
         goto look
       }
    :: atomic { entry == ENTRIES && oldest != BOUND && !CLAIM_SUCCEEDS -> end_look(); goto look }
    :: atomic {
         entry == ENTRIES && oldest != BOUND && CLAIM_SUCCEEDS ->
         state[HEAD] = CLAIMED + me; item = content[HEAD]; check_claim(); newest = 0; oldest = 0
       }
    fi;
    COUNT_AS_TAKEN(head_entry, head_count);
    atomic {
      CHECK(no_overwritten_read, content[HEAD] == item);
      state[HEAD] = FREE;
      end_look();
      if
      :: !gets_once -> goto look
      :: else
      fi
    }
  } unless {
    atomic { kill[(me == 0 && CONSUMER_MAY_DIE -> MORTAL_CONSUMER : 2)] ? _; dead = BIT(MORTAL_CONSUMER) }
  }
  atomic {
    end_look();
    opened[0] = 0; opened[1] = 0; least[0] = 0; least[1] = 0; seen = 0; short_count = 0; count = 0; word = 0
  }
}
