#include "python/native/gil.hpp"

namespace cuev::python {

// PyGILState_Check always says yes once there has been a subinterpreter.
bool this_thread_has_gil() {
  const PyThreadState* holder = _PyThreadState_UncheckedGet();
  return holder != nullptr && holder == PyGILState_GetThisThreadState();
}

void GilReleased::reacquire() {
  park_if_unwound([&] { PyEval_RestoreThread(thread_); });
}

void GilReleased::run_signal_handlers() {
  if (::gettid() != ::getpid()) return;  // only the main thread runs them
  reacquire();
  const bool raised = PyErr_CheckSignals() != 0;
  thread_ = PyEval_SaveThread();
  if (raised) throw Interrupted{};
}

}  // namespace cuev::python
