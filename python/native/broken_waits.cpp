// The parts of cuev/_broken_waits.py that Python cannot do by itself.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <csignal>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "python/native/bindings.hpp"
#include "python/native/thread_probe.hpp"
#include "support/deadline.hpp"
#include "support/thread_id.hpp"

namespace cuev::python {
namespace {

using namespace std::chrono_literals;
using binding::BrokenWait;
using ThreadIdent = unsigned long;

// Several times what a thread that runs Python takes to hand it over.
constexpr auto kGilTimeout = 25ms;

// Never destroyed, since its threads may outlast the interpreter.
struct DeliveryState {
  PyObject* deliver = nullptr;
  PyObject* placeholder_error = nullptr;
  std::atomic<int> signal{0};
  std::atomic<void (*)(int)> handler{nullptr};
  std::atomic<bool> stopped{false};
  std::atomic<int> gil_waiters{0};

  std::mutex mutex;
  std::list<BrokenWait> signalled;

  // Guarded by the GIL.
  std::map<ThreadIdent, std::vector<BrokenWait>> thrown;
  std::map<ThreadIdent, std::pair<Py_tracefunc, PyObject*>> saved_tracers;
};

DeliveryState& delivery_state = *new DeliveryState;

void on_signal(int number) {
  const int saved = errno;
  if (support::thread_id() == ::getpid()) {
    delivery_state.handler.load()(number);
  } else {
    handle_probe_signal();
  }
  errno = saved;
}

// Puts `on_signal` in front of Python's handler. Returns 0 if the program has taken the signal over.
int prepare_signal() {
  struct sigaction action {};
  const int number = delivery_state.signal;
  if (number == 0 || delivery_state.stopped || ::sigaction(number, nullptr, &action) != 0) return 0;
  if (action.sa_handler != delivery_state.handler && action.sa_handler != on_signal) return 0;
  action.sa_handler = on_signal;
  return ::sigaction(number, &action, nullptr) == 0 ? number : 0;
}

// The first call makes sure that the handler runs before the next bytecode, and the second ends a sleep.
bool signal_main_thread() {
  const int number = prepare_signal();
  if (number == 0) return false;
  PyErr_SetInterruptEx(number);
  support::signal_thread(::getpid(), number);
  return true;
}

// Python runs no handler on another thread, so that one is given a placeholder exception instead. That is
// safe while the thread is inside the driver with the GIL, since no Python can be running.
bool signal_other_thread(const BrokenWait& wait, const std::future<void>& gil) {
  const auto throw_placeholder = [&] {
    return this_thread_has_gil() && !wait.has_reached(wait.thread()) &&
           PyThreadState_SetAsyncExc(wait.thread(), delivery_state.placeholder_error) == 1;
  };
  do {
    const int number = prepare_signal();
    if (number == 0) return false;
    if (run_if_in_driver(wait.thread_id(), number, throw_placeholder)) return true;
  } while (gil.wait_for(kGilTimeout) != std::future_status::ready && !wait.has_reached(wait.thread()));
  return false;
}

// Empty if there is no signal to ask with.
std::optional<bool> thread_is_in_driver(const BrokenWait& wait) {
  const GilReleased released;
  const int number = prepare_signal();
  if (number == 0) return std::nullopt;
  return run_if_in_driver(wait.thread_id(), number, [] { return true; });
}

// Those of the calling thread.
std::vector<BrokenWait> signalled_waits() {
  const std::lock_guard lock(delivery_state.mutex);
  std::vector<BrokenWait> waits;
  std::ranges::copy_if(delivery_state.signalled, std::back_inserter(waits),
                       [](const BrokenWait& wait) { return wait.thread_id() == support::thread_id(); });
  return waits;
}

void call_deliver(const BrokenWait& wait, std::promise<void> has_gil) {
  ++delivery_state.gil_waiters;
  if (delivery_state.stopped) {
    --delivery_state.gil_waiters;
    return;
  }
  park_if_unwound([&] {
    const PyGILState_STATE state = PyGILState_Ensure();
    --delivery_state.gil_waiters;
    has_gil.set_value();
    PyObject* argument = nb::cast(wait, nb::rv_policy::copy).release().ptr();
    PyObject* result = PyObject_CallOneArg(delivery_state.deliver, argument);
    if (result == nullptr) PyErr_WriteUnraisable(delivery_state.deliver);
    Py_XDECREF(result);
    Py_DECREF(argument);
    PyGILState_Release(state);
  });
}

// A thread may be stuck behind the wait with the GIL in hand. Only a signal then gets through.
void start_delivery(const BrokenWait& wait) {
  std::promise<void> has_gil;
  const std::future<void> gil = has_gil.get_future();
  std::jthread delivery(call_deliver, wait, std::move(has_gil));
  if (gil.wait_for(kGilTimeout) == std::future_status::ready) return;
  std::unique_lock lock(delivery_state.mutex);
  const auto entry = delivery_state.signalled.insert(delivery_state.signalled.end(), wait);
  lock.unlock();
  if (wait.thread_id() == ::getpid() ? signal_main_thread() : signal_other_thread(wait, gil)) wait.release();
  delivery.join();
  lock.lock();
  delivery_state.signalled.erase(entry);
}

template <class Start>
void ignore_thread_failure(const Start& start) {
  try {
    start();
  } catch (const std::system_error&) {
    return;  // then the process cannot be told, and is ended
  }
}

void interrupt(const BrokenWait& wait) {
  ignore_thread_failure(
      [&] { std::thread([wait] { ignore_thread_failure([&] { start_delivery(wait); }); }).detach(); });
}

void install(nb::handle deliver, const nb::type_object& placeholder_error, int signal) {
  struct sigaction action {};
  if (signal != 0) ::sigaction(signal, nullptr, &action);
  delivery_state.deliver = deliver.inc_ref().ptr();
  delivery_state.placeholder_error = placeholder_error.inc_ref().ptr();
  delivery_state.handler = action.sa_handler;
  delivery_state.signal = signal;
  binding::interrupt_with(interrupt);
}

// Asking for the GIL crashes once the interpreter has gone.
void stop() {
  delivery_state.stopped = true;
  const GilReleased released;
  for (const support::Deadline deadline(1s); delivery_state.gil_waiters > 0 && !deadline.passed();)
    std::this_thread::sleep_for(1ms);
}

bool all_have_reached(const std::vector<BrokenWait>& waits, ThreadIdent thread) {
  return std::ranges::all_of(waits, [&](const BrokenWait& wait) { return wait.has_reached(thread); });
}

// No Python runs between the check and the throw, so a call that raises by itself either comes first or
// withdraws it.
void throw_in(ThreadIdent thread, const nb::type_object& type, std::vector<BrokenWait> waits) {
  if (all_have_reached(waits, thread)) return;
  delivery_state.thrown[thread] = std::move(waits);
  PyThreadState_SetAsyncExc(thread, type.ptr());
}

PyThreadState* state_of(ThreadIdent thread) {
  PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (state != nullptr && state->thread_id != thread) state = PyThreadState_Next(state);
  return state;
}

// Withdrawing one that has been taken would set the interpreter looking for it again.
void withdraw_throw(ThreadIdent thread) {
  if (delivery_state.thrown.erase(thread) == 0) return;
  const PyThreadState* state = state_of(thread);
  if (state != nullptr && state->async_exc != nullptr) PyThreadState_SetAsyncExc(thread, nullptr);
}

#if PY_VERSION_HEX < 0x030C0000
int on_trace(PyObject* callback, PyFrameObject* frame, int what, PyObject* /*argument*/) {
  if (what != PyTrace_OPCODE) return 0;
  Py_INCREF(callback);  // it may end the tracing
  PyObject* result = PyObject_CallOneArg(callback, reinterpret_cast<PyObject*>(frame));
  Py_DECREF(callback);
  Py_XDECREF(result);
  return result != nullptr ? 0 : -1;
}

// As sys.settrace, but for another thread. None puts its own tracer back.
void trace_thread(ThreadIdent thread, nb::handle callback) {
  PyThreadState* state = state_of(thread);
  if (const auto saved = delivery_state.saved_tracers.extract(thread)) {
    const auto [function, object] = saved.mapped();
    if (state != nullptr && state->c_tracefunc == on_trace) _PyEval_SetTrace(state, function, object);
    Py_XDECREF(object);
  }
  if (state == nullptr || callback.is_none()) return;
  delivery_state.saved_tracers[thread] = {state->c_tracefunc, Py_XNewRef(state->c_traceobj)};
  if (_PyEval_SetTrace(state, on_trace, callback.ptr()) != 0) throw nb::python_error();
}
#endif

}  // namespace

void withdraw_redundant_throw() {
  const auto thrown = delivery_state.thrown.find(PyThread_get_thread_ident());
  if (thrown != delivery_state.thrown.end() && all_have_reached(thrown->second, thrown->first))
    withdraw_throw(thrown->first);
}

void bind_broken_waits(nb::module_& module) {
  using Self = const BrokenWait&;
  nb::class_<BrokenWait>(module, "BrokenWait")
      .def("message", [](Self self) { return nb::bytes(self.error().what()); })
      .def("thread", &BrokenWait::thread)
      .def("thread_id", &BrokenWait::thread_id)
      .def("thread_is_alive", [](Self self) { return support::signal_thread(self.thread_id(), 0); })
      .def("thread_is_in_driver", thread_is_in_driver)
      .def("has_reached", &BrokenWait::has_reached, "thread"_a)
      .def("release", &BrokenWait::release)
      .def("mark_reached", &BrokenWait::mark_reached, "thread"_a);
  module.def("install_interrupts", install, "deliver"_a, "placeholder_error"_a, "signal"_a,
             nb::sig("def install_interrupts(deliver: collections.abc.Callable[[BrokenWait], None], "
                     "placeholder_error: type[BaseException], signal: int) -> None"));
  module.def("stop_interrupts", stop);
  module.def("signal_main_thread", signal_main_thread);
  module.def("signalled_waits", signalled_waits);
  module.def("throw_in", throw_in, "thread"_a, "kind"_a, "waits"_a);
  module.def(
      "throw_here",
      [](const nb::type_object& type) { PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), type.ptr()); },
      "kind"_a);
  module.def("withdraw_throw", withdraw_throw, "thread"_a);
#if PY_VERSION_HEX < 0x030C0000
  module.def("trace_thread", trace_thread, "thread"_a, "callback"_a.none(),
             nb::sig("def trace_thread(thread: int, "
                     "callback: collections.abc.Callable[[types.FrameType], None] | None) -> None"));
#endif
}

}  // namespace cuev::python
