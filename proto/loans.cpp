#include "proto/loans.hpp"

namespace cuev::proto {

// Either a consumer that claims sees that the ticket has gone, or this sees its claim.
void Loans::withdraw(std::uint32_t slot) const {
  ring_.offer(slot).ticket = 0;
  for (std::uint32_t place = 0; place < kMaxConsumers; ++place) static_cast<void>(cancel_claim(place, slot));
}

bool Loans::cancel_claim(std::uint32_t place, std::uint32_t slot) const {
  Word& loan = word(place, slot);
  std::uint64_t claim = Loan::kClaim;
  return loan == claim && loan.compare_exchange_strong(claim, 0);
}

void Loans::forget(std::uint32_t place) const {
  for (std::uint32_t slot = 0; slot < slots(); ++slot) give_back(place, slot);
}

std::optional<std::uint32_t> Loans::find(std::uint64_t ticket) const {
  for (std::uint32_t slot = 0; slot < slots(); ++slot) {
    if (ring_.offer(slot).ticket == ticket) return slot;
  }
  return std::nullopt;
}

bool Loans::claim(std::uint32_t place, std::uint32_t slot, std::uint64_t ticket) const {
  word(place, slot) = Loan::kClaim;
  if (ring_.offer(slot).ticket == ticket) return true;
  give_back(place, slot);
  return false;
}

bool Loans::confirm(std::uint32_t place, std::uint32_t slot, std::uint64_t ticket) const {
  std::uint64_t claim = Loan::kClaim;
  return word(place, slot).compare_exchange_strong(claim, Loan::kHeld | ticket);
}

}  // namespace cuev::proto
