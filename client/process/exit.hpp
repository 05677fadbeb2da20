// What a normal exit does, in order: it keeps other threads out of `record`, lets pending work finish, and
// stops the deferred deleter. `cuev::prepare_for_exit` runs those steps.
#pragma once

#include "support/deadline.hpp"

namespace cuev::detail {

// Sets the step that lets pending work finish. Forked children inherit it.
void finish_work_at_exit_with(void (*finish)(support::Deadline));

// Call once CUDA has started. Exit handlers run newest first, and ours must run before the driver's.
void prepare_for_exit_before_cuda();

}  // namespace cuev::detail
