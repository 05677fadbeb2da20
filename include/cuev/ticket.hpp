#pragma once

#include <compare>
#include <cstdint>
#include <ostream>

namespace cuev {

/// The number of a record: 1, 2, 3... `Ticket{0}` comes before them all, and is always complete.
class Ticket {
 public:
  constexpr Ticket() = default;
  constexpr explicit Ticket(std::uint64_t value) : value_(value) {}

  /// The number itself.
  [[nodiscard]] constexpr std::uint64_t value() const { return value_; }

  /// The ticket after this one.
  [[nodiscard]] constexpr Ticket next() const { return Ticket{value_ == UINT64_MAX ? value_ : value_ + 1}; }

  friend constexpr auto operator<=>(Ticket, Ticket) = default;
  friend std::ostream& operator<<(std::ostream& out, Ticket ticket) { return out << ticket.value_; }

 private:
  std::uint64_t value_ = 0;
};

}  // namespace cuev
