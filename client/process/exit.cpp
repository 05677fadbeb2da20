#include "client/process/exit.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <cuev/exit.hpp>

#include "client/process/deferred_deleter.hpp"
#include "client/process/exit_gate.hpp"
#include "client/process/fork.hpp"

namespace cuev::detail {
namespace {

constexpr std::chrono::seconds kPendingWorkTimeout{10};
constexpr std::chrono::seconds kDeleterTimeout{1};
constexpr std::chrono::seconds kRestOfExit{1};

std::atomic<void (*)(support::Deadline)> finish_work{nullptr};
std::atomic<bool> uses_cuda{false};

// The steps run once before the driver's exit handlers and once after, on one allowance.
struct ExitAllowance {
  support::Deadline deadline{kPendingWorkTimeout};
};

__attribute__((constructor)) void open_exit_gate_in_children() {
  ::pthread_atfork(nullptr, nullptr, [] { exit_gate.reset(); });
}

// The library's destructor runs after the program's own, which may still record.
__attribute__((destructor)) void prepare_for_exit_last() { prepare_for_exit(); }

}  // namespace

void finish_work_at_exit_with(void (*finish)(support::Deadline)) { finish_work = finish; }

void prepare_for_exit_before_cuda() {
  if (!uses_cuda.load(std::memory_order_relaxed) && !uses_cuda.exchange(true)) std::atexit(prepare_for_exit);
}

}  // namespace cuev::detail

void cuev::prepare_for_exit() {
  using namespace detail;
  const auto finish = finish_work.load();
  if (finish == nullptr && !uses_cuda) return;  // a later exit handler may be the first to use the library
  exit_gate.close_until(support::Clock::time_point::max());
  if (finish != nullptr) finish(PerProcess<ExitAllowance>::get().deadline);
  DeferredDeleter::get().stop(support::Deadline(kDeleterTimeout));
  exit_gate.close_until(support::Clock::now() + kRestOfExit);
}
