#include "client/channel/latest_slots.hpp"

#include "client/event/open_event.hpp"

namespace cuev::detail {
namespace {

using proto::Loan;
using Result = SlotClaimer::Attempt::Result;

bool may_be_reading(const KnownConsumer& consumer, Loan loan) {
  return loan.is_held() || (loan.reads_end() != 0 && consumer.done->completed() < loan.reads_end());
}

}  // namespace

// Claims are spared where they can be, or a fast producer would cancel every one.
std::optional<std::uint32_t> reclaim(const proto::Loans& loans, ConsumerSet& consumers,
                                     const boost::circular_buffer<std::uint32_t>& slots,
                                     const std::function<bool(std::uint32_t)>& is_outdated) {
  const auto is_wanted = [&](std::uint32_t slot, bool claims_count) {
    return std::any_of(consumers.members.begin(), consumers.members.end(), [&](const auto& consumer) {
      const Loan loan = loans.of(consumer->index, slot);
      return (claims_count && loan.is_claim()) || may_be_reading(*consumer, loan);
    });
  };
  for (const std::uint32_t slot : slots) {
    if (!is_outdated(slot) || is_wanted(slot, true)) continue;
    loans.withdraw(slot);
    if (!is_wanted(slot, false)) return slot;
  }
  // With all of them withdrawn, no loan can move to a slot that the search has yet to reach.
  for (const std::uint32_t slot : slots) {
    if (is_outdated(slot)) loans.withdraw(slot);
  }
  consumers.drop_departed();  // another may have borrowed in the stead of one that has just died
  for (const std::uint32_t slot : slots) {
    if (is_outdated(slot) && !is_wanted(slot, false)) return slot;
  }
  return std::nullopt;
}

struct SlotClaimer::SlotUsage {
  std::uint32_t in_use = 1;  // slots, with the wanted one
  std::uint32_t held = 1;    // those of them that only a release frees
  std::vector<std::uint64_t> words;
  std::shared_ptr<KnownConsumer> blocker;
  Loan blockers_loan{0};
};

SlotClaimer::SlotClaimer(const proto::Ring& ring, std::uint32_t consumer)
    : ring_(ring), loans_(ring), consumer_index_(consumer) {
  loans_.forget(consumer_index_);
}

SlotClaimer::SlotUsage SlotClaimer::count_beside(std::uint32_t wanted) const {
  SlotUsage usage;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    if (slot == wanted) continue;
    bool in_use = false;
    bool held = false;
    for (const auto& consumer : consumers_.members) {
      const Loan loan = loans_.of(consumer->index, slot);
      if (!loan.is_claim() && !may_be_reading(*consumer, loan)) continue;
      in_use = true;
      held = held || loan.is_held();
      usage.words.push_back(loan.word);
      if (usage.blocker != nullptr && usage.blockers_loan.word <= loan.word) continue;
      usage.blocker = consumer;  // in the end the one whose reads are under way, or the oldest holder
      usage.blockers_loan = loan;
    }
    usage.in_use += in_use ? 1 : 0;
    usage.held += held ? 1 : 0;
  }
  return usage;
}

// Their consumers may be stopped. One that is not has been overtaken anyway, and looks again.
bool SlotClaimer::cancel_claims_before(std::uint64_t ticket) const {
  bool cancelled = false;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    if (loans_.offered_in(slot) >= ticket) continue;
    for (const auto& consumer : consumers_.members)
      cancelled = loans_.cancel_claim(consumer->index, slot) || cancelled;
  }
  return cancelled;
}

SlotClaimer::Attempt SlotClaimer::look_for_room(std::uint32_t slot, std::uint64_t ticket, bool holds_any) {
  consumers_.drop_departed();
  if (consumers_.joins != ring_.header().joins) return {Result::stale_consumers};
  const SlotUsage usage = count_beside(slot);
  if (usage.in_use <= loans_.most_lent()) return {Result::lent, slot, {}, ticket};
  if (cancel_claims_before(ticket)) return {Result::overtaken};
  // A count is not of one instant, and so can meet one consumer's loan in several slots, or that of one
  // who has died beside its successor's.
  consumers_.drop_departed();
  if (count_beside(slot).words != usage.words) return {Result::overtaken};
  if (holds_any && usage.held > loans_.most_lent()) return {Result::would_hang};
  OpenEvent& done = *usage.blocker->done;
  const std::uint64_t reads_end = usage.blockers_loan.reads_end();
  return {
      Result::must_wait, slot, {done.shared_from_this(), {reads_end != 0 ? reads_end : done.issued() + 1}}};
}

SlotClaimer::Attempt SlotClaimer::borrow_exactly(std::uint64_t ticket, bool holds_any) {
  const auto slot = loans_.find(ticket);
  if (!slot || !loans_.claim(consumer_index_, *slot, ticket)) return {Result::overtaken};
  try {
    Attempt attempt = look_for_room(*slot, ticket, holds_any);
    if (attempt.result != Result::lent) {
      give_back(*slot, 0);
    } else if (!loans_.confirm(consumer_index_, *slot, ticket)) {
      attempt.result = Result::overtaken;
    }
    return attempt;
  } catch (...) {
    give_back(*slot, 0);
    throw;
  }
}

std::optional<std::uint64_t> SlotClaimer::find_one_to_share(std::uint64_t newest) {
  if (first_refused_ == 0) first_refused_ = newest;
  std::optional<std::uint64_t> best;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    const std::uint64_t ticket = loans_.offered_in(slot);
    const auto reads_it = [&](const auto& consumer) {
      return may_be_reading(*consumer, loans_.of(consumer->index, slot));
    };
    if (ticket >= best.value_or(first_refused_) && ticket < newest &&
        std::ranges::any_of(consumers_.members, reads_it))
      best = ticket;
  }
  return best;
}

SlotClaimer::Attempt SlotClaimer::predict_exactly(std::uint64_t ticket, bool holds_any) {
  const auto slot = loans_.find(ticket);
  return slot ? look_for_room(*slot, ticket, holds_any) : Attempt{Result::overtaken};
}

SlotClaimer::Attempt SlotClaimer::try_newest_or_shared(Try try_exactly, std::uint64_t newest,
                                                       bool holds_any) {
  Attempt attempt = (this->*try_exactly)(newest, holds_any);
  if (const auto older = attempt.result == Result::must_wait ? find_one_to_share(newest) : std::nullopt) {
    if (Attempt shared = (this->*try_exactly)(*older, holds_any); shared.result == Result::lent)
      return shared;
  }
  return attempt;
}

SlotClaimer::Attempt SlotClaimer::borrow(std::uint64_t newest, bool holds_any) {
  Attempt attempt = try_newest_or_shared(&SlotClaimer::borrow_exactly, newest, holds_any);
  if (attempt.result == Result::lent) first_refused_ = 0;
  return attempt;
}

SlotClaimer::Attempt SlotClaimer::predict(std::uint64_t newest, bool holds_any) {
  return try_newest_or_shared(&SlotClaimer::predict_exactly, newest, holds_any);
}

}  // namespace cuev::detail
