#include "tools/ctl/self_test.hpp"

#include <array>
#include <atomic>
#include <thread>

#include "driver/files.hpp"
#include "driver/gpus.hpp"
#include "driver/memory.hpp"
#include "driver/work_stream.hpp"
#include "support/child_process.hpp"
#include "support/format.hpp"
#include "support/shared_memory.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;
using driver::cuda;
using Word = std::atomic<std::uint64_t>;

constexpr std::uint64_t kData = 42;
// Ample for a stream that is not really waiting to run on.
constexpr auto kTimeToRunAhead = 50ms;
constexpr auto kTimeToLeave = 5s;

// The sender's work is held behind the gate until the receiver has seen its own held up.
struct SharedState {
  Word gate;
  Word data;
  Word raw_counter;
  Word passed;
  Word recorded;
  Word over;
  CUipcEventHandle raw_handle;
  Word refused_as_exclusive;
  Word failed;
  std::array<char, 1024> failure;
};

class SelfTest {
 public:
  SelfTest(std::optional<SharedEvent> event, std::optional<Device> gpu, EventKind kind)
      : event_(std::move(event)), gpu_(std::move(gpu)), kind_(kind) {}

  void run(support::Deadline deadline) {
    std::array sides{start(&SelfTest::send), start(&SelfTest::receive)};
    const auto has_ended = [&](support::ChildProcess& side) {
      return side.wait(support::Deadline(1ms)).has_value();
    };
    while (!std::ranges::any_of(sides, has_ended) && !deadline.passed()) {
    }
    const bool timed_out = !std::ranges::any_of(sides, has_ended);
    shared_->gate = shared_->over = 1;
    int result = 0;
    bool have_left = true;
    for (auto& side : sides) {
      auto ending = side.wait(support::Deadline(kTimeToLeave));
      // A busy driver can take many seconds to end a context, which is no failure.
      if (!ending && shared_->failed == 0 && result == 0) ending = side.wait(deadline);
      have_left = have_left && ending.has_value();
      result = std::max(result, ending.value_or(0));
      side.kill();
      driver::remove_files_of(side.pid());
    }
    if (shared_->refused_as_exclusive != 0) throw GpuIsExclusive();
    if (timed_out)
      throw Error(
          "the record did not arrive in time; check nvidia-smi and the kernel's log, or raise --timeout");
    if (shared_->failed != 0) throw Error(shared_->failure.data());
    if (result != 0) throw Error(support::format("one of the two processes ended with {}", result));
    if (!have_left)
      throw Error(
          "one of the two processes did not end in time; check nvidia-smi and the kernel's log, or raise "
          "--timeout");
  }

 private:
  support::ChildProcess start(void (SelfTest::*side)(CUstream)) {
    return support::ChildProcess([&] {
      try {
        std::optional<driver::WorkStream> stream;
        std::optional<driver::HostRegistration> pinned;
        if (gpu_) {
          open_stream(stream, driver::find_gpu(gpu_->uuid()));
          driver::require(driver::current_device(), driver::Capability::stream_values);
          shared_address_ = pinned.emplace(&*shared_, sizeof(SharedState)).address();
        }
        report_failure_of([&] { (this->*side)(stream ? stream->get() : nullptr); });
      } catch (const std::exception& error) {
        fail(error);
      }
      return 0;
    });
  }

  // It takes both signs: the error has other causes too, and under MPS processes do share an exclusive GPU.
  void open_stream(std::optional<driver::WorkStream>& stream, CUdevice device) {
    try {
      stream.emplace(device);
    } catch (const CudaError& error) {
      int mode = CU_COMPUTEMODE_DEFAULT;
      if (error.code() == CUDA_ERROR_DEVICE_UNAVAILABLE)
        cuda().device_get_attribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
      if (mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS) shared_->refused_as_exclusive = 1;
      throw;
    }
  }

  // Inside the stream's scope, since leaving that waits for whatever is still held up.
  template <class Side>
  void report_failure_of(const Side& side) {
    try {
      side();
    } catch (const std::exception& error) {
      fail(error);
    }
  }

  void fail(const std::exception& error) {
    if (shared_->failed.exchange(1) == 0)
      std::string_view(error.what()).copy(shared_->failure.data(), shared_->failure.size() - 1);
    shared_->gate = shared_->over = 1;
  }

  void await(const Word& word) const {
    while (word == 0 && shared_->over == 0) std::this_thread::sleep_for(1ms);
  }

  [[nodiscard]] CUdeviceptr on_gpu(const Word& word) const {
    return shared_address_ + static_cast<std::size_t>(&word - &shared_->gate) * sizeof(Word);
  }

  void send(CUstream stream) {
    if (stream == nullptr) {
      shared_->recorded = 1;
      await(shared_->gate);
      shared_->data = kData;
      event_->record(host);
    } else {
      cuda().stream_wait_value(stream, on_gpu(shared_->gate), 1, CU_STREAM_WAIT_VALUE_GEQ);
      cuda().stream_write_value(stream, on_gpu(shared_->data), kData, 0);
      record(stream);
      shared_->recorded = 1;
    }
    await(shared_->over);
  }

  void receive(CUstream stream) {
    await(shared_->recorded);
    if (shared_->over != 0) return;
    if (stream != nullptr) {
      block(stream);
      cuda().stream_write_value(stream, on_gpu(shared_->passed), 1, 0);
      std::this_thread::sleep_for(kTimeToRunAhead);
    }
    if (shared_->passed != 0 || (event_ && event_->query(Ticket{1})))
      throw Error("a wait ended before its record");
    shared_->gate = 1;
    if (stream != nullptr) cuda().stream_synchronize(stream);
    if (event_) event_->synchronize(Ticket{1});
    if (shared_->data != kData) throw Error("the data before the record had not arrived after the wait");
  }

  void record(CUstream stream) {
    if (event_) return static_cast<void>(event_->record(stream));
    if (kind_ == EventKind::counter)
      return cuda().stream_write_value(stream, on_gpu(shared_->raw_counter), 1, 0);
    driver::require(driver::current_device(), driver::Capability::interprocess_events);
    CUevent raw = nullptr;
    cuda().event_create(&raw, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    cuda().ipc_get_event_handle(&shared_->raw_handle, raw);
    cuda().event_record(raw, stream);
  }

  void block(CUstream stream) {
    if (event_) return event_->block(stream, Ticket{1});
    if (kind_ == EventKind::counter)
      return cuda().stream_wait_value(stream, on_gpu(shared_->raw_counter), 1, CU_STREAM_WAIT_VALUE_GEQ);
    CUevent raw = nullptr;
    cuda().ipc_open_event_handle(&raw, shared_->raw_handle);
    cuda().stream_wait_event(stream, raw, 0);
  }

  std::optional<SharedEvent> event_;
  std::optional<Device> gpu_;
  EventKind kind_;
  support::Shared<SharedState> shared_;
  CUdeviceptr shared_address_ = 0;
};

}  // namespace

void run_self_test(const std::optional<Client>& client, const std::optional<Device>& gpu, EventKind kind,
                   Timeout timeout) {
  std::optional<SharedEvent> event;
  if (client) event = kind == EventKind::ipc ? client->create_event({}, *gpu) : client->create_counter();
  SelfTest(std::move(event), gpu, kind).run(support::Deadline(timeout.duration()));
}

}  // namespace cuev::ctl
