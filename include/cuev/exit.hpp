#pragma once

#include <cuev/export.hpp>

namespace cuev {

/// The status with which cuev ends a process that has GPU work behind a broken wait, and has not been told
/// within 4 s. It is `EX_TEMPFAIL`.
inline constexpr int peer_lost_exit_status = 75;

/// Does what a normal exit does for shared events: waits up to 10 s for this process's pending records, and
/// marks every event as left on purpose. Call it just before `_exit`, which otherwise counts as dying.
CUEV_API void prepare_for_exit();

}  // namespace cuev
