#include "python/native/gil.hpp"

#include "support/thread_id.hpp"

namespace cuev::python {

// PyGILState_Check always says yes once there has been a subinterpreter.
bool this_thread_has_gil() {
#if PY_VERSION_HEX >= 0x030D0000
  const PyThreadState* holder = PyThreadState_GetUnchecked();
#else
  const PyThreadState* holder = _PyThreadState_UncheckedGet();
#endif
  return holder != nullptr && holder == PyGILState_GetThisThreadState();
}

void GilReleased::reacquire() {
  park_if_unwound([&] { PyEval_RestoreThread(thread_); });
}

void GilReleased::run_signal_handlers() {
  if (support::thread_id() != ::getpid()) return;  // only the main thread runs them
  reacquire();
  const bool raised = PyErr_CheckSignals() != 0;
  thread_ = PyEval_SaveThread();
  if (raised) throw Interrupted{};
}

}  // namespace cuev::python
