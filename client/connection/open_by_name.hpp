#pragma once

#include "client/connection/connect.hpp"
#include "client/connection/session.hpp"

namespace cuev::detail {

// Sends an open, and waits until the deadline for its name to be created.
Response<proto::Opened> await_name(Session& session, proto::OpenByName request, support::Deadline deadline,
                                   const Endpoint& endpoint);

}  // namespace cuev::detail
