#include <algorithm>
#include <cstring>
#include <thread>

#include "driver/context.hpp"
#include "tests/sim/sim.hpp"

namespace {

using Kind = sim::Operation::Kind;

// The comparison is cyclic, as the driver's is.
void await(const std::atomic<std::uint64_t>& word, std::uint64_t value) {
  for (int looks = 0; static_cast<std::int64_t>(word - value) < 0; looks += looks < 100 ? 1 : 0) {
    if (looks < 100) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

void execute(const sim::Operation& operation) {
  if (operation.kind == Kind::stamp) {
    auto* stamp = static_cast<sim::Timestamp*>(operation.target);
    stamp->time = std::chrono::steady_clock::now();
    stamp->number = operation.value;
  }
  auto* word = static_cast<std::atomic<std::uint64_t>*>(operation.target);
  if (operation.kind == Kind::clock)
    *word = static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch().count());
  if (operation.kind == Kind::copy) std::memcpy(operation.target, operation.source, operation.value);
  if (operation.kind == Kind::fill) std::memset(operation.target, operation.filler, operation.value);
  static const bool faulty = std::getenv("CUEV_SIM_IGNORE_WAITS") != nullptr;
  if (operation.kind == Kind::wait && !faulty) await(*word, operation.value);
  // An event's records complete in order, so one whose recorder died holds up all later ones.
  if (operation.kind == Kind::complete) await(*word, operation.value - 1);
  if (operation.kind == Kind::write || operation.kind == Kind::complete) word->store(operation.value);
}

}  // namespace

CUstream_st::CUstream_st(CUcontext owner) : context(owner), life(owner->id), id(sim::next_id()) {
  const std::lock_guard lock(sim::state_mutex());
  owner->streams.push_back(this);
  std::thread([this] { run(); }).detach();
}

void CUstream_st::push(const sim::Operation& operation) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pushed_ - done_ < queue_.size(); });
  queue_.at(pushed_++ % queue_.size()) = operation;
  changed_.notify_all();
}

bool CUstream_st::idle() {
  const std::lock_guard lock(mutex_);
  return done_ == pushed_;
}

void CUstream_st::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&, wanted = pushed_] { return done_ >= wanted; });
}

void CUstream_st::run() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return done_ < pushed_; });
    const sim::Operation next = queue_.at(done_ % queue_.size());
    lock.unlock();
    if (next.kind == Kind::fault) context->faulted = true;
    if (!context->faulted) execute(next);
    if (next.kind == Kind::callback) {
      const CUresult result = context->faulted ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
      reinterpret_cast<CUstreamCallback>(next.value)(this, result, next.target);
    }
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

namespace sim {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::atomic<int> captures{0};

std::vector<CUstream>& spare_streams() {
  static auto* spare = new std::vector<CUstream>;
  return *spare;
}

CUresult enqueue(CUstream stream, Operation operation) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  SIM_REQUIRE(resolve(stream)->context == current(), CUDA_ERROR_INVALID_CONTEXT);
  if (!may_access(current()->device, operation.target) || !may_access(current()->device, operation.source))
    operation = {.kind = Kind::fault};
  if (CUgraph graph = resolve(stream)->capturing) {
    graph->steps.emplace_back([operation](CUstream replaying) { replaying->push(operation); });
  } else {
    resolve(stream)->push(operation);
  }
  return CUDA_SUCCESS;
}

}  // namespace

bool is_destroyed(CUstream stream) {
  return !cuev::driver::is_default(stream) && (stream->life != stream->context->id || is_gone(stream->green));
}

CUstream resolve(CUstream stream) {
  if (!cuev::driver::is_default(stream)) return stream;
  const std::lock_guard lock(state_mutex());
  CUstream& legacy = (current_green() != nullptr ? current_green() : current())->legacy;
  if (legacy == nullptr) {
    legacy = new CUstream_st(current());
    legacy->green = current_green();
  }
  return legacy;
}

void drain(CUcontext context) {
  std::unique_lock lock(state_mutex());
  const auto streams = context->streams;
  lock.unlock();
  for (CUstream stream : streams) stream->drain();
}

bool is_relaxed() { return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

bool spoil_captures() {
  if (captures == 0 || current() == nullptr) return false;
  const std::lock_guard lock(state_mutex());
  bool spoiled = false;
  for (CUstream stream : current()->streams) {
    if (CUgraph graph = stream->capturing) spoiled = graph->spoiled = true;
  }
  return spoiled;
}

CUresult stream_create(CUstream* stream, unsigned /*flags*/) {
  SIM_REQUIRE_CONTEXT();
  const std::lock_guard lock(state_mutex());
  const auto spare = std::ranges::find_if(spare_streams(), [](CUstream old) {
    return old->context == current() && !is_destroyed(old) && current_green() == nullptr;
  });
  if (spare != spare_streams().end()) {
    *stream = *spare;
    (*stream)->id = next_id();
    spare_streams().erase(spare);
    return CUDA_SUCCESS;
  }
  *stream = new CUstream_st(current());
  (*stream)->green = current_green();
  return CUDA_SUCCESS;
}

// Queued work still runs, so the thread stays. Like the driver, it gives an idle stream's handle out again.
CUresult stream_destroy(CUstream stream) {
  SIM_REQUIRE_STREAM(stream);
  if (!started() || stream->green != nullptr || stream->capturing != nullptr || !stream->idle())
    return CUDA_SUCCESS;
  const std::lock_guard lock(state_mutex());
  spare_streams().push_back(stream);
  return CUDA_SUCCESS;
}

CUresult stream_query(CUstream stream) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  return resolve(stream)->idle() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// Like the driver's, it spins.
CUresult stream_synchronize(CUstream stream) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  while (!resolve(stream)->idle()) std::this_thread::yield();
  return CUDA_SUCCESS;
}

CUresult stream_get_ctx(CUstream stream, CUcontext* context) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE_STREAM(stream);
  stream = resolve(stream);
  SIM_REQUIRE(!stream->made_by_green_call || version() >= 13000, CUDA_ERROR_NOT_SUPPORTED);
  *context = stream->green != nullptr ? stream->green : stream->context;
  return CUDA_SUCCESS;
}

CUresult stream_get_id(CUstream stream, unsigned long long* id) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  *id = resolve(stream)->id;
  return CUDA_SUCCESS;
}

CUresult stream_begin_capture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  resolve(stream)->capturing = new CUgraph_st;
  ++captures;
  return CUDA_SUCCESS;
}

CUresult stream_end_capture(CUstream stream, CUgraph* graph) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  *graph = resolve(stream)->capturing.exchange(nullptr);
  SIM_REQUIRE(*graph != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  --captures;
  return (*graph)->spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult graph_instantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  *executable = reinterpret_cast<CUgraphExec>(graph);
  return CUDA_SUCCESS;
}

CUresult graph_launch(CUgraphExec executable, CUstream stream) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  for (const auto& step : reinterpret_cast<CUgraph>(executable)->steps) step(resolve(stream));
  return CUDA_SUCCESS;
}

CUresult stream_is_capturing(CUstream stream, CUstreamCaptureStatus* status) {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE_STREAM(stream);
  *status =
      resolve(stream)->capturing != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult exchange_capture_mode(CUstreamCaptureMode* mode) {
  std::swap(capture_mode, *mode);
  return CUDA_SUCCESS;
}

CUresult stream_add_callback(CUstream stream, CUstreamCallback callback, void* data, unsigned /*flags*/) {
  return enqueue(
      stream, {.kind = Kind::callback, .target = data, .value = reinterpret_cast<std::uintptr_t>(callback)});
}

CUresult stream_wait_value(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
  SIM_REQUIRE(is_registered(address) && flags == CU_STREAM_WAIT_VALUE_GEQ, CUDA_ERROR_INVALID_VALUE);
  return enqueue(stream, {.kind = Kind::wait, .target = reinterpret_cast<void*>(address), .value = value});
}

CUresult stream_write_value(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned /*flags*/) {
  SIM_REQUIRE(is_registered(address), CUDA_ERROR_INVALID_VALUE);
  return enqueue(stream, {.kind = Kind::write, .target = reinterpret_cast<void*>(address), .value = value});
}

CUresult stream_batch_mem_op(CUstream stream, unsigned count, CUstreamBatchMemOpParams* steps,
                             unsigned /*flags*/) {
  CUresult result = CUDA_SUCCESS;
  for (const CUstreamBatchMemOpParams* step = steps; step < steps + count && result == CUDA_SUCCESS; ++step) {
    const auto& wait = step->waitValue;
    const auto& write = step->writeValue;
    if (step->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64) {
      result = stream_wait_value(stream, wait.address, wait.value64, wait.flags);
    } else {
      SIM_REQUIRE(step->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64, CUDA_ERROR_INVALID_VALUE);
      result = stream_write_value(stream, write.address, write.value64, write.flags);
    }
  }
  return result;
}

CUresult upload(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return enqueue(stream, {Kind::copy, reinterpret_cast<void*>(to), from, bytes});
}

CUresult fill(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  return enqueue(
      stream, {.kind = Kind::fill, .target = reinterpret_cast<void*>(to), .value = bytes, .filler = value});
}

CUresult download(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return enqueue(stream, {Kind::copy, to, reinterpret_cast<const void*>(from), bytes});
}

CUresult copy(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return download(reinterpret_cast<void*>(to), from, bytes, stream);
}

// A kernel whose name starts with "trap" faults, and cuev's own stores the time. Every other is an empty one.
CUresult module_load(CUmodule* /*module*/, const void* /*image*/) {
  SIM_REQUIRE_CONTEXT();
  drain(current());
  return CUDA_SUCCESS;
}
CUresult module_get_function(CUfunction* kernel, CUmodule /*module*/, const char* name) {
  const std::string_view text = name;
  const Kind kind = text.starts_with("trap") ? Kind::fault
                    : text == "cuev_stamp"   ? Kind::clock
                                             : Kind::nothing;
  *kernel = reinterpret_cast<CUfunction>(static_cast<std::uintptr_t>(kind));
  return CUDA_SUCCESS;
}
CUresult launch_kernel(CUfunction kernel, unsigned /*grid_x*/, unsigned /*grid_y*/, unsigned /*grid_z*/,
                       unsigned /*block_x*/, unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/,
                       CUstream stream, void** parameters, void** /*extra*/) {
  const auto kind = static_cast<Kind>(reinterpret_cast<std::uintptr_t>(kernel));
  if (kind != Kind::clock) return enqueue(stream, {.kind = kind});
  const CUdeviceptr target = *static_cast<CUdeviceptr*>(*parameters);
  SIM_REQUIRE(is_registered(target), CUDA_ERROR_INVALID_VALUE);
  return enqueue(stream, {.kind = kind, .target = reinterpret_cast<void*>(target)});
}

}  // namespace sim
