// Nothing in this module runs Python code, signal handlers aside. At interpreter exit, Python ends a thread
// that asks for the GIL by unwinding it, which aborts the process if C++ frames are in the way.
#pragma once

#include <nanobind/nanobind.h>

#include <cuev/interrupt.hpp>

namespace cuev::python {

// A signal handler has raised, and its Python exception is set.
struct Interrupted {};

class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { take_back(); }

  // Throws `Interrupted`.
  void run_signal_handlers();

 private:
  void take_back();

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
