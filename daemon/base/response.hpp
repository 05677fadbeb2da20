#pragma once

#include <memory>

#include "proto/messages.hpp"
#include "support/deadline.hpp"
#include "support/unique_fd.hpp"

namespace cuev::daemon {

using ClientId = std::uint64_t;
using SharedFd = std::shared_ptr<const support::UniqueFd>;
using support::Clock;

// A reply, and whatever keeps its descriptor open until it has been sent.
struct Response {
  proto::Reply reply;
  SharedFd fd = {};
  std::uint64_t used_token = 0;
};

}  // namespace cuev::daemon
