#pragma once

#include "client/connection/session.hpp"

namespace cuev::detail {

// Like `Session::call`, but also for a create on a GPU that this process can use and the daemon cannot. A
// helper that is started from here sees what this process sees.
Response<proto::Opened> create_on_any_gpu(Session& session, proto::Create request, Timeout timeout);

}  // namespace cuev::detail
