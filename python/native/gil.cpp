#include "python/native/gil.hpp"

namespace cuev::python {

void GilReleased::take_back() {
  park_if_unwound([&] { PyEval_RestoreThread(thread_); });
}

void GilReleased::run_signal_handlers() {
  if (::gettid() != ::getpid()) return;  // only the main thread runs them
  take_back();
  const bool raised = PyErr_CheckSignals() != 0;
  thread_ = PyEval_SaveThread();
  if (raised) throw Interrupted{};
}

}  // namespace cuev::python
