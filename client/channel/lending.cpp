#include "client/channel/lending.hpp"

namespace cuev::detail {
namespace {

using proto::Loan;
using Result = Borrower::Attempt::Result;

bool may_be_reading(const Reader& reader, Loan loan) {
  return loan.is_held() || (loan.reads_end() != 0 && reader.done->completed() < loan.reads_end());
}

}  // namespace

// Claims are spared where they can be, or a fast producer would cancel every one.
std::optional<std::uint32_t> reclaim(const proto::Loans& loans, Roster& roster,
                                     const boost::circular_buffer<std::uint32_t>& slots,
                                     const std::function<bool(std::uint32_t)>& is_outdated) {
  const auto is_wanted = [&](std::uint32_t slot, bool claims_count) {
    return std::any_of(roster.readers.begin(), roster.readers.end(), [&](const auto& reader) {
      const Loan loan = loans.of(reader->index, slot);
      return (claims_count && loan.is_claim()) || may_be_reading(*reader, loan);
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
  roster.drop_leavers();  // another may have borrowed in the stead of one that has just died
  for (const std::uint32_t slot : slots) {
    if (is_outdated(slot) && !is_wanted(slot, false)) return slot;
  }
  return std::nullopt;
}

struct Borrower::Census {
  std::uint32_t in_use = 1;  // slots, with the wanted one
  std::uint32_t held = 1;    // those of them that only a release frees
  std::vector<std::uint64_t> words;
  std::shared_ptr<Reader> culprit;
  Loan culprits_loan{0};
};

Borrower::Borrower(const proto::Ring& ring, std::uint32_t consumer)
    : ring_(ring), loans_(ring), index_(consumer) {
  loans_.forget(index_);
}

Borrower::Census Borrower::count_beside(std::uint32_t wanted) const {
  Census census;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    if (slot == wanted) continue;
    bool in_use = false;
    bool held = false;
    for (const auto& reader : roster_.readers) {
      const Loan loan = loans_.of(reader->index, slot);
      if (!loan.is_claim() && !may_be_reading(*reader, loan)) continue;
      in_use = true;
      held = held || loan.is_held();
      census.words.push_back(loan.word);
      if (census.culprit != nullptr && census.culprits_loan.word <= loan.word) continue;
      census.culprit = reader;  // in the end the one whose reads are under way, or the oldest holder
      census.culprits_loan = loan;
    }
    census.in_use += in_use ? 1 : 0;
    census.held += held ? 1 : 0;
  }
  return census;
}

// Their consumers may be stopped. One that is not has been overtaken anyway, and looks again.
bool Borrower::cancel_claims_before(std::uint64_t ticket) const {
  bool cancelled = false;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    if (loans_.offered_in(slot) >= ticket) continue;
    for (const auto& reader : roster_.readers)
      cancelled = loans_.cancel_claim(reader->index, slot) || cancelled;
  }
  return cancelled;
}

Borrower::Attempt Borrower::look_for_room(std::uint32_t slot, std::uint64_t ticket, bool holds_any) {
  roster_.drop_leavers();
  if (roster_.joins != ring_.header().joins) return {Result::stale_roster};
  const Census census = count_beside(slot);
  if (census.in_use <= loans_.most_lent()) return {Result::lent, slot, {}, ticket};
  if (cancel_claims_before(ticket)) return {Result::overtaken};
  // A count is not of one instant, and so can meet one consumer's loan in several slots, or that of one
  // who has died beside its successor's.
  roster_.drop_leavers();
  if (count_beside(slot).words != census.words) return {Result::overtaken};
  if (holds_any && census.held > loans_.most_lent()) return {Result::would_hang};
  EventHold& done = *census.culprit->done;
  const std::uint64_t reads_end = census.culprits_loan.reads_end();
  return {
      Result::must_wait, slot, {done.shared_from_this(), {reads_end != 0 ? reads_end : done.issued() + 1}}};
}

Borrower::Attempt Borrower::borrow_exactly(std::uint64_t ticket, bool holds_any) {
  const auto slot = loans_.find(ticket);
  if (!slot || !loans_.claim(index_, *slot, ticket)) return {Result::overtaken};
  try {
    Attempt attempt = look_for_room(*slot, ticket, holds_any);
    if (attempt.result != Result::lent) {
      give_back(*slot, 0);
    } else if (!loans_.confirm(index_, *slot, ticket)) {
      attempt.result = Result::overtaken;
    }
    return attempt;
  } catch (...) {
    give_back(*slot, 0);
    throw;
  }
}

std::optional<std::uint64_t> Borrower::find_one_to_share(std::uint64_t newest) {
  if (first_refused_ == 0) first_refused_ = newest;
  std::optional<std::uint64_t> best;
  for (std::uint32_t slot = 0; slot < loans_.slots(); ++slot) {
    const std::uint64_t ticket = loans_.offered_in(slot);
    const auto reads_it = [&](const auto& reader) {
      return may_be_reading(*reader, loans_.of(reader->index, slot));
    };
    if (ticket >= best.value_or(first_refused_) && ticket < newest &&
        std::ranges::any_of(roster_.readers, reads_it))
      best = ticket;
  }
  return best;
}

Borrower::Attempt Borrower::foresee_exactly(std::uint64_t ticket, bool holds_any) {
  const auto slot = loans_.find(ticket);
  return slot ? look_for_room(*slot, ticket, holds_any) : Attempt{Result::overtaken};
}

Borrower::Attempt Borrower::try_newest_or_shared(Try try_exactly, std::uint64_t newest, bool holds_any) {
  Attempt attempt = (this->*try_exactly)(newest, holds_any);
  if (const auto older = attempt.result == Result::must_wait ? find_one_to_share(newest) : std::nullopt) {
    if (Attempt shared = (this->*try_exactly)(*older, holds_any); shared.result == Result::lent)
      return shared;
  }
  return attempt;
}

Borrower::Attempt Borrower::borrow(std::uint64_t newest, bool holds_any) {
  Attempt attempt = try_newest_or_shared(&Borrower::borrow_exactly, newest, holds_any);
  if (attempt.result == Result::lent) first_refused_ = 0;
  return attempt;
}

Borrower::Attempt Borrower::foresee(std::uint64_t newest, bool holds_any) {
  return try_newest_or_shared(&Borrower::foresee_exactly, newest, holds_any);
}

}  // namespace cuev::detail
