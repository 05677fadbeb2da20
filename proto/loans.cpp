#include "proto/loans.hpp"

namespace cuev::proto {

// Either a consumer that claims sees that the ticket has gone, or this sees its claim.
void Loans::withdraw(std::uint32_t slot) const {
  ring_.loans_of(slot).ticket = 0;
  for (std::uint32_t consumer = 0; consumer < kMaxConsumers; ++consumer)
    static_cast<void>(cancel_claim(consumer, slot));
}

bool Loans::cancel_claim(std::uint32_t consumer, std::uint32_t slot) const {
  Word& loan = word(consumer, slot);
  std::uint64_t claim = Loan::kClaim;
  return loan == claim && loan.compare_exchange_strong(claim, 0);
}

void Loans::forget(std::uint32_t consumer) const {
  for (std::uint32_t slot = 0; slot < slots(); ++slot) give_back(consumer, slot);
}

std::optional<std::uint32_t> Loans::find(std::uint64_t ticket) const {
  for (std::uint32_t slot = 0; slot < slots(); ++slot) {
    if (ring_.loans_of(slot).ticket == ticket) return slot;
  }
  return std::nullopt;
}

bool Loans::claim(std::uint32_t consumer, std::uint32_t slot, std::uint64_t ticket) const {
  word(consumer, slot) = Loan::kClaim;
  if (ring_.loans_of(slot).ticket == ticket) return true;
  give_back(consumer, slot);
  return false;
}

bool Loans::confirm(std::uint32_t consumer, std::uint32_t slot, std::uint64_t ticket) const {
  std::uint64_t claim = Loan::kClaim;
  return word(consumer, slot).compare_exchange_strong(claim, Loan::kHeld | ticket);
}

}  // namespace cuev::proto
