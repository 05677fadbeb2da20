#pragma once

#include <map>

#include "client/event/core/context_mapping.hpp"
#include "client/gpu/pinned_mapping.hpp"
#include "proto/timestamps.hpp"

namespace cuev::detail {

// One opening's access to the stamps of an event with timing.
class Timestamps {
 public:
  // What one context needs to stamp records.
  struct Writer {
    const driver::ClockKernel& kernel;
    std::uint64_t clock;
    std::shared_ptr<PinnedMapping> memory;
  };

  explicit Timestamps(int fd);

  [[nodiscard]] proto::Timestamp& of(std::uint64_t ticket) const {
    return (*static_cast<proto::TimestampRing*>(mapping_.get_address()))[ticket % proto::Timestamp::kCount];
  }

  // The first use in a context is slow, so this comes before owning the event. The context must be current.
  const Writer& writer_for(ContextMapping& mapping);

  // For the event's owner.
  void stamp_on_host(std::uint64_t ticket) const;
  void stamp_on(CUstream stream, const Writer& writer, std::uint64_t ticket) const;

  // No more records will come.
  void release_writers();

 private:
  support::UniqueFd fd_;
  support::Mapping mapping_;
  std::mutex mutex_;
  std::map<const ContextMapping*, Writer> writers_;
};

}  // namespace cuev::detail
