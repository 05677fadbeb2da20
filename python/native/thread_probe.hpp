// Finds out whether a thread is inside the CUDA driver, by having it look at its own stack in a signal
// handler.
#pragma once

#include <sys/types.h>

#include <functional>

namespace cuev::python {

// The handler, for any thread but the main one.
void handle_probe_signal();

// If the thread is inside the driver, runs `action` in its handler, and returns the result. Also false if no
// answer comes within a few milliseconds. `signal` must lead to `handle_probe_signal`.
bool run_if_in_driver(pid_t thread_id, int signal, const std::function<bool()>& action);

}  // namespace cuev::python
