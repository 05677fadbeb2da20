#pragma once

#include <map>

#include "client/context_view.hpp"
#include "proto/timestamps.hpp"

namespace cuev::detail {

// One hold's access to the stamps of an event with timing.
class StampBook {
 public:
  // What one context needs to stamp records.
  struct Pen {
    const driver::ClockKernel& kernel;
    std::uint64_t clock;
    std::shared_ptr<PinnedMapping> memory;
  };

  explicit StampBook(int fd);

  [[nodiscard]] proto::Timestamp& of(std::uint64_t ticket) const {
    return (*static_cast<proto::TimestampRing*>(mapping_.get_address()))[ticket % proto::Timestamp::kCount];
  }

  // The first use in a context is slow, so this comes before owning the event. The context must be current.
  const Pen& pen_for(ContextView& view);

  // For the event's owner.
  void stamp_on_host(std::uint64_t ticket) const;
  void stamp_on(CUstream stream, const Pen& pen, std::uint64_t ticket) const;

  // No more records will come.
  void put_away_pens();

 private:
  support::UniqueFd fd_;
  support::Mapping mapping_;
  std::mutex mutex_;
  std::map<const ContextView*, Pen> pens_;
};

}  // namespace cuev::detail
