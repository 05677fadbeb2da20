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

namespace cuev::python {
namespace {

// The handler's, the C library's, and the driver's innermost.
constexpr int kFramesLookedAt = 12;
constexpr std::chrono::milliseconds kPatience{10};

// One question is asked at a time. The word holds the id of the thread that is asked, or one of these.
constexpr pid_t kFree = 0;
constexpr pid_t kBusy = -1;  // an asker is preparing, or a handler is answering
constexpr pid_t kYes = -2;
constexpr pid_t kNo = -3;
std::atomic<pid_t> question{kFree};

// Guarded by kBusy.
const std::function<bool()>* asked_action = nullptr;
std::uintptr_t driver_begin = 0;
std::uintptr_t driver_end = 0;

int note_if_driver(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
  if (std::string_view(library->dlpi_name).find("libcuda.so") == std::string_view::npos) return 0;
  driver_begin = library->dlpi_addr;
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type == PT_LOAD) driver_end = library->dlpi_addr + segment.p_vaddr + segment.p_memsz;
  }
  return 1;
}

bool this_thread_is_in_driver() {
  struct Search {
    int frames_left = kFramesLookedAt;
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

bool replace(pid_t from, pid_t to) { return question.compare_exchange_strong(from, to); }

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

}  // namespace

// A signal that comes after its question was withdrawn does nothing.
void answer_probe() {
  if (replace(::gettid(), kBusy)) question = this_thread_is_in_driver() && (*asked_action)() ? kYes : kNo;
}

bool run_if_in_driver(pid_t thread_id, int signal, const std::function<bool()>& action) {
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { question = kFree; });
  while (!replace(kFree, kBusy)) pause_briefly();
  ::dl_iterate_phdr(note_if_driver, nullptr);
  asked_action = &action;
  question = thread_id;
  ::tgkill(::getpid(), thread_id, signal);
  for (const support::Deadline deadline(kPatience);; pause_briefly()) {
    if (replace(kYes, kFree)) return true;
    if (replace(kNo, kFree) || (deadline.passed() && replace(thread_id, kFree))) return false;
  }
}

}  // namespace cuev::python
