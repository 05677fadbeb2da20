#include "tests/harness/test_stream.hpp"

#include <cstring>
#include <thread>

#include "driver/gpus.hpp"

namespace cuev::test {
namespace {

using driver::cuda;

constexpr std::size_t kStagingWords = std::size_t{1} << 17;

// Unregistering would wait for streams that a test leaves stuck on purpose.
CUdeviceptr register_leaked(void* memory, std::size_t bytes) {
  CUdeviceptr address = 0;
  if (cuda().host_get_device_pointer.unchecked(&address, memory, 0) == CUDA_SUCCESS) return address;
  return make_leaked<driver::HostRegistration>(memory, bytes).address();
}

}  // namespace

TestStream::TestStream(std::optional<int> gpu)
    : staging_(static_cast<std::uint64_t*>(
          make_leaked<support::Mapping>(support::map_anonymous(kStagingWords * sizeof *staging_))
              .get_address())) {
  if (!gpu) return;
  stream_.emplace(driver::find_gpu(driver::visible_gpus().at(static_cast<std::size_t>(*gpu))));
  register_leaked(staging_, kStagingWords * sizeof *staging_);
}

Ticket TestStream::record(const SharedEvent& event) const {
  return stream_ ? event.record(get()) : event.record(host);
}

void TestStream::block(const SharedEvent& event, Ticket ticket) const {
  if (stream_) return event.block(get(), ticket, kLongTimeout);
  event.synchronize(ticket, kLongTimeout);
}

void TestStream::hold_until(const Signal& signal) {
  if (!stream_) return signal.await();
  cuda().stream_wait_value(get(), reach(signal), 1, CU_STREAM_WAIT_VALUE_GEQ);
}

CUdeviceptr TestStream::reach(const Signal& signal) {
  return register_leaked(signal.address(), sizeof(std::uint64_t));
}

void TestStream::raise(CUdeviceptr signal) const { cuda().stream_write_value(get(), signal, 1, 0); }

std::uint64_t& TestStream::next_word() {
  if (used_ == kStagingWords) throw std::length_error("the test stream's staging memory is used up");
  return staging_[used_++];
}

void TestStream::store(void* cell, std::uint64_t value) {
  const std::uint64_t& word = next_word() = value;
  if (stream_) return stream_->upload(cell, &word, sizeof word);
  std::memcpy(cell, &word, sizeof word);
}

const std::uint64_t& TestStream::load(const void* cell) {
  std::uint64_t& word = next_word() = UINT64_MAX;
  if (stream_) {
    stream_->download(&word, cell, sizeof word);
  } else {
    std::memcpy(&word, cell, sizeof word);
  }
  return word;
}

void TestStream::finish() const {
  if (stream_)
    wait_until("a stream to finish",
               [&] { return cuda().stream_query.unchecked(get()) != CUDA_ERROR_NOT_READY; });
  if (stream_) stream_->synchronize();
}

// That something does not happen is no state to wait for, so this alone goes by time.
bool TestStream::is_held_up() const {
  std::this_thread::sleep_for(100ms);
  return cuda().stream_query.unchecked(get()) == CUDA_ERROR_NOT_READY;
}

PinnedReader::PinnedReader(TestStream& stream) : stream_(stream) {
  const CUdevice gpu = driver::current_device();
  scratch_ =
      make_leaked<driver::GpuMapping>(gpu, driver::allocate_shareable(gpu, kBytes).get(), kBytes).address();
}

const std::uint64_t& PinnedReader::read(const void* pinned) const {
  cuda().upload(scratch_, pinned, kBytes, stream_.get());
  return stream_.load(reinterpret_cast<void*>(scratch_));
}

Kernel::Kernel(const std::string& name) {
  const std::string source = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry " + name +
                             "_kernel() { " + (name == "trap" ? "trap; " : "") + "ret; }";
  CUmodule module = nullptr;
  cuda().module_load(&module, source.c_str());
  cuda().module_get_function(&function_, module, (name + "_kernel").c_str());
}

void Kernel::launch(const TestStream& stream) const {
  cuda().launch_kernel(function_, 1, 1, 1, 1, 1, 1, 0, stream.get(), nullptr, nullptr);
}

Graph::Graph(const TestStream& stream, const std::function<void()>& work) : stream_(stream.get()) {
  cuda().stream_begin_capture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
  work();
  CUgraph graph = nullptr;
  cuda().stream_end_capture(stream_, &graph);
  cuda().graph_instantiate(&executable_, graph, 0);
}

void Graph::replay() const { cuda().graph_launch(executable_, stream_); }

Child fork_gated_recorder(const SharedEvent& event, const Signal& gate) {
  return fork_process([&] {
    TestStream stream(0);
    stream.hold_until(gate);
    stream.record(event);
    stream.finish();
  });
}

}  // namespace cuev::test
