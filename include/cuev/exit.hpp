#pragma once

#include <cuev/export.hpp>

namespace cuev {

/// Does what a normal exit does for shared events: waits up to 10 s for this process's pending records, and
/// marks every event as left on purpose. Call it just before `_exit`, which otherwise counts as dying.
CUEV_API void prepare_for_exit();

}  // namespace cuev
