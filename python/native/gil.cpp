#include "python/native/gil.hpp"

#include <unistd.h>

namespace cuev::python {

// If Python unwinds this thread instead of giving it the GIL, the thread stays here until the process ends.
// Inlined into a noexcept caller, the guard might not run.
__attribute__((noinline)) void GilReleased::take_back() {
  struct ParkIfUnwound {
    bool unwinding = true;
    ~ParkIfUnwound() {
      while (unwinding) ::pause();
    }
  } guard;
  PyEval_RestoreThread(thread_);
  guard.unwinding = false;
}

void GilReleased::run_signal_handlers() {
  if (::gettid() != ::getpid()) return;  // only the main thread runs them
  take_back();
  const bool raised = PyErr_CheckSignals() != 0;
  thread_ = PyEval_SaveThread();
  if (raised) throw Interrupted{};
}

}  // namespace cuev::python
