#include "python/native/thread_probe.hpp"

#include <link.h>
#include <pthread.h>
#include <unistd.h>
#include <unwind.h>

#include <atomic>
#include <csignal>
#include <span>
#include <string_view>
#include <thread>

#include "support/deadline.hpp"
#include "support/thread_id.hpp"

namespace cuev::python {
namespace {

// The handler's, the C library's, and the driver's innermost.
constexpr int kMaxFrames = 12;
constexpr std::chrono::milliseconds kReplyTimeout{10};

// One probe runs at a time. The word holds the id of the thread that is probed, or one of these.
constexpr pid_t kFree = 0;
constexpr pid_t kBusy = -1;  // a prober is preparing, or a handler is answering
constexpr pid_t kYes = -2;
constexpr pid_t kNo = -3;
std::atomic<pid_t> probe_state{kFree};

// Guarded by kBusy.
const std::function<bool()>* probe_action = nullptr;
std::uintptr_t driver_begin = 0;
std::uintptr_t driver_end = 0;

int find_driver_range(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
  if (std::string_view(library->dlpi_name).find("libcuda.so") == std::string_view::npos) return 0;
  driver_begin = library->dlpi_addr;
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type == PT_LOAD) driver_end = library->dlpi_addr + segment.p_vaddr + segment.p_memsz;
  }
  return 1;
}

bool this_thread_is_in_driver() {
  struct Search {
    int frames_left = kMaxFrames;
    bool found = false;
  } search;
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* data) {
        auto& [frames_left, found] = *static_cast<Search*>(data);
        const std::uintptr_t address = _Unwind_GetIP(frame);
        found = address >= driver_begin && address < driver_end;
        return found || --frames_left == 0 ? _URC_END_OF_STACK : _URC_NO_REASON;
      },
      &search);
  return search.found;
}

bool change_state(pid_t from, pid_t to) { return probe_state.compare_exchange_strong(from, to); }

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

}  // namespace

// A signal that comes after its probe was withdrawn does nothing.
void handle_probe_signal() {
  if (change_state(support::thread_id(), kBusy))
    probe_state = this_thread_is_in_driver() && (*probe_action)() ? kYes : kNo;
}

bool run_if_in_driver(pid_t thread_id, int signal, const std::function<bool()>& action) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(nullptr, nullptr, [] { probe_state = kFree; });
  while (!change_state(kFree, kBusy)) pause_briefly();
  ::dl_iterate_phdr(find_driver_range, nullptr);
  probe_action = &action;
  probe_state = thread_id;
  support::signal_thread(thread_id, signal);
  for (const support::Deadline deadline(kReplyTimeout);; pause_briefly()) {
    if (change_state(kYes, kFree)) return true;
    if (change_state(kNo, kFree) || (deadline.passed() && change_state(thread_id, kFree))) return false;
  }
}

}  // namespace cuev::python
