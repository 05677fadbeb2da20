#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <sstream>

#include "support/text.hpp"
#include "tests/sim/sim.hpp"

namespace sim {
namespace {

constexpr int kGpus = 2;

std::atomic<bool> initialised{false};
std::atomic<bool> forked{false};
std::array<int, kGpus> visible{};
int visible_count = 0;
thread_local std::array<CUcontext, 32> stack{};
thread_local std::size_t depth = 0;

CUctx_st& primary(CUdevice device) {
  static auto* contexts = new std::array<CUctx_st, kGpus>;
  return contexts->at(static_cast<std::size_t>(device));
}

// Like the driver, it stops at the first entry that is not a GPU.
void read_visible_devices() {
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(setting != nullptr ? setting : "0,1");
  visible_count = 0;
  for (std::string entry; visible_count < kGpus && std::getline(entries, entry, ',');) {
    if (entry != "0" && entry != "1") break;
    visible.at(static_cast<std::size_t>(visible_count++)) = entry[0] - '0';
  }
}

bool exists(CUdevice device) { return device >= 0 && device < visible_count; }

void end(CUctx_st& context) {
  context.id = 0;
  context.faulted = false;
  context.legacy = nullptr;
  forget_events_of(&context);
}

}  // namespace

std::recursive_mutex& state_mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

bool started() { return initialised && !forked; }
CUcontext current() { return depth > 0 ? stack.at(depth - 1) : nullptr; }
int physical_gpu(CUdevice device) { return visible.at(static_cast<std::size_t>(device)); }

unsigned long long next_id() {
  static std::atomic<unsigned long long> last{0};
  return ++last;
}

// CUEV_SIM_CRASHES makes it end the process.
CUresult init(unsigned /*flags*/) {
  if (std::getenv("CUEV_SIM_CRASHES") != nullptr) std::raise(SIGKILL);
  SIM_REQUIRE(!forked, CUDA_ERROR_NOT_INITIALIZED);
  const std::lock_guard lock(state_mutex());
  if (initialised) return CUDA_SUCCESS;
  read_visible_devices();
  SIM_REQUIRE(visible_count > 0, CUDA_ERROR_NO_DEVICE);
  ::pthread_atfork(nullptr, nullptr, [] { forked = true; });
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult get_error_name(CUresult /*error*/, const char** name) {
  *name = "a simulated error";
  return CUDA_SUCCESS;
}

CUresult device_get(CUdevice* device, int ordinal) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(exists(ordinal), CUDA_ERROR_INVALID_DEVICE);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult device_get_count(int* count) {
  SIM_REQUIRE_STARTED();
  *count = visible_count;
  return CUDA_SUCCESS;
}

CUresult device_get_name(char* name, int length, CUdevice /*device*/) {
  std::strncpy(name, "Simulated GPU", static_cast<std::size_t>(length));
  return CUDA_SUCCESS;
}

CUresult device_get_uuid(CUuuid* uuid, CUdevice device) {
  SIM_REQUIRE(exists(device), CUDA_ERROR_INVALID_DEVICE);
  std::memset(uuid, 0xa0 + physical_gpu(device), sizeof *uuid);
  return CUDA_SUCCESS;
}

// CUEV_SIM_LACKS names, by number, one attribute that the GPUs do not have.
CUresult device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const char* lacking = std::getenv("CUEV_SIM_LACKS");
  *value = lacking != nullptr && lacking == std::to_string(attribute) ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult primary_retain(CUcontext* context, CUdevice device) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(exists(device), CUDA_ERROR_INVALID_DEVICE);
  // CUEV_SIM_STUCK names a GPU on which this call never returns.
  if (cuev::support::environment("CUEV_SIM_STUCK") == std::to_string(physical_gpu(device))) {
    for (;;) ::pause();
  }
  const std::lock_guard lock(state_mutex());
  *context = &primary(device);
  ++(*context)->references;
  if ((*context)->id == 0) {
    (*context)->device = device;
    (*context)->id = next_id();
  }
  return CUDA_SUCCESS;
}

CUresult primary_release(CUdevice device) {
  SIM_REQUIRE_STARTED();
  const std::lock_guard lock(state_mutex());
  CUctx_st& context = primary(device);
  if (--context.references == 0) end(context);
  return CUDA_SUCCESS;
}

// Like the driver, it first lets the queued work finish.
CUresult primary_reset(CUdevice device) {
  SIM_REQUIRE_STARTED();
  drain(&primary(device));
  const std::lock_guard lock(state_mutex());
  end(primary(device));
  forget_memory_of(&primary(device));
  return CUDA_SUCCESS;
}

CUresult primary_get_state(CUdevice device, unsigned* flags, int* active) {
  SIM_REQUIRE_STARTED();
  *flags = 0;
  *active = primary(device).id != 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult ctx_create(CUcontext* context, CUexecAffinityParam* /*affinity*/, int /*count*/, unsigned /*flags*/,
                    CUdevice device) {
  SIM_REQUIRE_STARTED();
  *context = new CUctx_st;
  (*context)->device = device;
  (*context)->id = next_id();
  return ctx_push(*context);
}

CUresult ctx_get_current(CUcontext* context) {
  SIM_REQUIRE_STARTED();
  *context = current();
  return CUDA_SUCCESS;
}

CUresult ctx_push(CUcontext context) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  stack.at(depth++) = context;
  return CUDA_SUCCESS;
}

CUresult ctx_pop(CUcontext* context) {
  SIM_REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
  *context = stack.at(--depth);
  return CUDA_SUCCESS;
}

CUresult ctx_get_device(CUdevice* device) {
  SIM_REQUIRE_CONTEXT();
  *device = current()->device;
  return CUDA_SUCCESS;
}

CUresult ctx_get_id(CUcontext context, unsigned long long* id) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(context != nullptr && context->id != 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult ctx_get_limit(std::size_t* value, CUlimit /*limit*/) {
  SIM_REQUIRE_CONTEXT();
  *value = 0;
  return CUDA_SUCCESS;
}

CUresult ctx_set_limit(CUlimit /*limit*/, std::size_t /*value*/) {
  SIM_REQUIRE_CONTEXT();
  return CUDA_SUCCESS;
}

CUresult ctx_synchronize() {
  SIM_REQUIRE_CONTEXT();
  SIM_REQUIRE(!spoil_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  drain(current());
  return CUDA_SUCCESS;
}

}  // namespace sim
