// The two sides of a `latest` channel's loans: proto/loans.hpp has the rules. A loan counts only while its
// consumer is in the consumer set, so a death ends it.
#pragma once

#include <boost/circular_buffer.hpp>
#include <functional>

#include "client/channel/consumer_set.hpp"
#include "client/event/core/wait_report.hpp"
#include "proto/loans.hpp"

namespace cuev::detail {

// The first of `slots` that is outdated and that nobody reads, with its message withdrawn. The answer holds
// only if the consumer set is found up to date afterwards.
std::optional<std::uint32_t> reclaim(const proto::Loans& loans, ConsumerSet& consumers,
                                     const boost::circular_buffer<std::uint32_t>& slots,
                                     const std::function<bool(std::uint32_t)>& is_outdated);

// For one thread at a time.
class SlotClaimer {
 public:
  struct Attempt {
    enum class Result {
      lent,
      overtaken,        // by a newer message, or by another consumer: look again
      stale_consumers,  // refresh them first
      must_wait,        // for `dependency`
      would_hang,       // it holds a message itself, so those that it would wait for may be waiting for it
    };

    Result result;
    std::uint32_t slot = 0;
    WaitDependency dependency = {};
    std::uint64_t ticket = 0;  // of the message that is lent
  };

  // Make it before the consumer enters its entry.
  SlotClaimer(const proto::Ring& ring, std::uint32_t consumer);

  [[nodiscard]] ConsumerSet& consumers() { return consumers_; }

  // With no room for the newest message, it shares one that another consumer has, if that is no older than
  // the one that it was first refused. So each waits for one round of loans at most, and nobody for a waiter.
  Attempt borrow(std::uint64_t newest, bool holds_any);

  // What `borrow` would say, but with nothing claimed.
  Attempt predict(std::uint64_t newest, bool holds_any);

  void give_back(std::uint32_t slot, std::uint64_t reads_end) const {
    loans_.give_back(consumer_index_, slot, reads_end);
  }

 private:
  struct SlotUsage;
  using Try = Attempt (SlotClaimer::*)(std::uint64_t ticket, bool holds_any);

  [[nodiscard]] SlotUsage count_beside(std::uint32_t wanted) const;
  Attempt borrow_exactly(std::uint64_t ticket, bool holds_any);
  Attempt predict_exactly(std::uint64_t ticket, bool holds_any);
  Attempt try_newest_or_shared(Try try_exactly, std::uint64_t newest, bool holds_any);
  Attempt look_for_room(std::uint32_t slot, std::uint64_t ticket, bool holds_any);
  [[nodiscard]] bool cancel_claims_before(std::uint64_t ticket) const;
  std::optional<std::uint64_t> find_one_to_share(std::uint64_t newest);

  const proto::Ring& ring_;
  proto::Loans loans_;
  std::uint32_t consumer_index_;
  ConsumerSet consumers_;
  std::uint64_t first_refused_ = 0;  // since the last loan
};

}  // namespace cuev::detail
