// Two consumers join a `latest` channel and borrow its messages. Anyone may stop or die at any step, and a
// consumer may get the entry of one that has died. Streams end their reads and writes at any later time.
//
// FAULT_NO_SECOND_LOOK          no_overwritten_read   A consumer does not look at the offer after its claim.
// FAULT_CONFIRM_BY_STORE        no_overwritten_read   A consumer confirms a claim that has been cancelled.
// FAULT_WITHDRAW_LAST           no_overwritten_read   The producer looks at the loans, and then withdraws.
// FAULT_CLAIMS_NOT_CANCELLED    no_overwritten_read   Withdrawing leaves the claims.
// FAULT_CANCEL_BY_STORE         no_overwritten_read   A consumer cancels a claim that has become a loan.
// FAULT_JOINS_NOT_RECHECKED     no_overwritten_read   The producer misses a join during its search.
// FAULT_PENDING_READS_IGNORED   no_overwritten_read   A release frees the slot before its reads have ended.
// FAULT_NEWEST_BY_ISSUE         newest_stays          A pending message outdates the newest complete one.
// FAULT_OFFER_AFTER_RECORD      newest_stays          The producer records, and then offers.
// FAULT_NO_COUNT                producer_never_waits  A consumer confirms without counting.
// FAULT_CLAIMS_NOT_COUNTED      producer_never_waits  A consumer counts only loans.
// FAULT_READS_NOT_COUNTED       producer_never_waits  A consumer does not count pending reads.
// FAULT_COUNT_WITH_OLD_SET      producer_never_waits  A consumer counts without those that joined after it.
// FAULT_ONE_PASS                producer_never_waits  The producer spares every claim.
// FAULT_WITHDRAW_IN_TURN        producer_never_waits  The last search withdraws each slot as it gets there.
// FAULT_DEPARTED_DROPPED_EARLY  producer_never_waits  The producer drops the departed only before withdrawing.
// FAULT_OLD_LOANS_KEPT          no_hang               A consumer inherits the loans of its entry.
// FAULT_DEAD_LOANS_COUNTED      no_hang               A consumer counts the loans of one that has died.
// FAULT_WAITS_WHILE_HOLDING     no_hang               A consumer waits for room that only a release can make.
#define SLOTS 3
#define MESSAGES 4
#define RECEIVES (me == 0 -> 2 : 1)
#define MOST_HELD 2
#define MORTAL true
#define ON_STREAMS true

#include "latest_slots.inc"
