// How a `latest` channel lends its slots, so that the producer never waits for a consumer.
//
// Consumers together borrow at most `slots - 2`. That leaves one for the newest complete message, and one to
// write. Any process may stop or die between any two steps, and every atomic is sequentially consistent.
//
//   consumer: find, claim, count the slots that are claimed or lent, confirm; later give back
//   producer: withdraw a message older than the newest complete one, and only then look at its loans
//
// Of two consumers that claim at once, one counts the other. A claim is not yet a loan: a consumer that is
// stopped before it has counted must not cost the producer its slot, so `withdraw` cancels claims. Nor
// must it hold up other consumers, so one that finds no room cancels the claims on older messages.
#pragma once

#include "proto/ring.hpp"

namespace cuev::proto {

// One consumer's word for one slot.
struct Loan {
  static constexpr std::uint64_t kClaim = std::uint64_t{1} << 62;
  static constexpr std::uint64_t kHeld = std::uint64_t{1} << 63;  // with the message's ticket

  [[nodiscard]] bool is_claim() const { return word == kClaim; }
  [[nodiscard]] bool is_held() const { return word >= kHeld; }

  // Once it is given back, the ticket of the consumer's `done` event that its reads end with; else 0.
  [[nodiscard]] std::uint64_t reads_end() const { return word < kClaim ? word : 0; }

  std::uint64_t word;
};

class Loans {
 public:
  explicit Loans(const Ring& ring) : ring_(ring) {}

  [[nodiscard]] std::uint32_t slots() const { return static_cast<std::uint32_t>(ring_.shape().slots); }
  [[nodiscard]] std::uint32_t most_lent() const { return slots() - RingShape::kSlotsNeverLent; }
  [[nodiscard]] Loan of(std::uint32_t consumer, std::uint32_t slot) const { return {word(consumer, slot)}; }

  // Before the message is recorded.
  void offer(std::uint32_t slot, std::uint64_t ticket) const { ring_.loans_of(slot).ticket = ticket; }

  // The slot gets no new loan after this.
  void withdraw(std::uint32_t slot) const;

  // 0 if nothing is.
  [[nodiscard]] std::uint64_t offered_in(std::uint32_t slot) const { return ring_.loans_of(slot).ticket; }

  // Anyone may, at any time. Returns whether there was one.
  [[nodiscard]] bool cancel_claim(std::uint32_t consumer, std::uint32_t slot) const;

  // Before a consumer enters its entry.
  void forget(std::uint32_t consumer) const;

  [[nodiscard]] std::optional<std::uint32_t> find(std::uint64_t ticket) const;

  // These two fail if the message has been withdrawn.
  [[nodiscard]] bool claim(std::uint32_t consumer, std::uint32_t slot, std::uint64_t ticket) const;
  [[nodiscard]] bool confirm(std::uint32_t consumer, std::uint32_t slot, std::uint64_t ticket) const;

  void give_back(std::uint32_t consumer, std::uint32_t slot, std::uint64_t reads_end = 0) const {
    word(consumer, slot) = reads_end;
  }

 private:
  [[nodiscard]] Word& word(std::uint32_t consumer, std::uint32_t slot) const {
    return ring_.loans_of(slot).loans.at(consumer);
  }

  const Ring& ring_;
};

}  // namespace cuev::proto
