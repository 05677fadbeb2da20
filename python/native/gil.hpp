// Nothing in this module runs Python code but under `park_if_unwound`, or for signal handlers. At exit,
// Python ends a thread that asks for the GIL by unwinding it, which aborts the process if C++ frames are in
// the way.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cuev/interrupt.hpp>

namespace cuev::python {

// A signal handler has raised, and its Python exception is set.
struct Interrupted {};

bool this_thread_has_gil();

// If Python unwinds this thread instead of giving it the GIL, the thread stays here until the process ends.
// Inlined into a noexcept caller, the guard might not run.
template <class Call>
__attribute__((noinline)) void park_if_unwound(const Call& call) {
  struct Guard {
    bool unwinding = true;
    ~Guard() {
      while (unwinding) ::pause();
    }
  } guard;
  call();
  guard.unwinding = false;
}

class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { reacquire(); }

  // Throws `Interrupted`.
  void run_signal_handlers();

 private:
  void reacquire();

  PyThreadState* thread_;
};

// Runs `call`, which may wait, so that other threads go on and Ctrl-C ends it.
template <class Call>
auto without_gil(const Call& call) {
  GilReleased released;
  const InterruptScope scope([&] { released.run_signal_handlers(); });
  return call();
}

}  // namespace cuev::python
