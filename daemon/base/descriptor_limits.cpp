#include "daemon/base/descriptor_limits.hpp"

#include <sys/resource.h>

#include <algorithm>

#include "support/system_error.hpp"

namespace cuev::daemon {
namespace {

constexpr rlim_t kMostReserved = 512;
constexpr rlim_t kMostClients = 16384;
constexpr rlim_t kMostBuffers = 262144;

}  // namespace

DescriptorLimits divide_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) support::throw_errno("read the limit on descriptors");
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  const rlim_t all = ::setrlimit(RLIMIT_NOFILE, &raised) == 0 ? limit.rlim_max : limit.rlim_cur;
  const rlim_t share = (all - std::min(all / 4, kMostReserved)) / 2;
  return {static_cast<std::uint32_t>(std::min(share, kMostClients)),
          static_cast<std::uint32_t>(std::min(share, kMostBuffers))};
}

}  // namespace cuev::daemon
