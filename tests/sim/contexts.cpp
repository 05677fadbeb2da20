#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>
#include <utility>

#include "support/format.hpp"
#include "support/never_destroyed.hpp"
#include "support/text.hpp"
#include "tests/sim/sim.hpp"

namespace sim {
namespace {

using cuev::support::environment;

constexpr int kGpus = 2;
constexpr int kMpsEnabled = 133;

std::atomic<bool> initialised{false};
std::atomic<bool> forked{false};
std::array<int, kGpus> visible{};
int visible_count = 0;
bool has_mps_server = false;
thread_local std::array<CUcontext, 32> stack{};
thread_local std::size_t depth = 0;

CUcontext top() { return depth > 0 ? stack.at(depth - 1) : nullptr; }

CUctx_st& primary(CUdevice device) {
  static auto* contexts = new std::array<CUctx_st, kGpus>;
  return contexts->at(static_cast<std::size_t>(device));
}

// As tests/python/fake_mps.py lays out its folder.
std::string mps_file(const std::string& name) { return environment("CUDA_MPS_PIPE_DIRECTORY") + "/" + name; }

std::vector<std::string> split(const std::string& list) {
  std::istringstream text(list);
  std::vector<std::string> entries;
  for (std::string entry; std::getline(text, entry, ',');) entries.push_back(entry);
  return entries;
}

std::vector<std::string> entries_of(const char* variable, const char* if_unset) {
  const char* setting = std::getenv(variable);
  return split(setting != nullptr ? setting : if_unset);
}

std::string name_of(int gpu) {
  const std::string two = cuev::support::format("a{}a{}", gpu, gpu);
  return cuev::support::format("{}{}{}-{}-{}-{}-{}{}{}", is_set("CUEV_SIM_MIG") ? "MIG-" : "GPU-", two, two,
                               two, two, two, two, two, two);
}

// Like the driver, it stops at the first entry that is not a GPU, and enumerates only one MIG instance.
std::vector<int> choose(const std::vector<int>& allowed, const std::vector<std::string>& entries) {
  std::vector<int> chosen;
  for (const std::string& entry : entries) {
    std::size_t index = 0;
    while (index < allowed.size() && entry != std::to_string(index) && entry != name_of(allowed[index]))
      ++index;
    if (index == allowed.size() || chosen.size() == (is_set("CUEV_SIM_MIG") ? 1 : kGpus)) break;
    chosen.push_back(allowed[index]);
  }
  return chosen;
}

void read_visible_devices() {
  const auto in_cgroup = entries_of("CUEV_SIM_CGROUP", "0,1");
  std::vector<int> allowed;
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if (std::ranges::count(in_cgroup, std::to_string(gpu)) != 0) allowed.push_back(gpu);
  }
  // A client of MPS chooses among the server's GPUs.
  std::string servers;
  has_mps_server = !environment("CUDA_MPS_PIPE_DIRECTORY").empty() &&
                   std::getline(std::ifstream(mps_file("gpus")), servers);
  if (has_mps_server) allowed = choose(allowed, split(servers));
  const auto chosen = choose(allowed, entries_of("CUDA_VISIBLE_DEVICES", "0,1"));
  visible_count = static_cast<int>(chosen.size());
  std::ranges::copy(chosen, visible.begin());
}

bool uses_mps() { return has_mps_server || is_set("CUEV_SIM_MPS"); }

bool exists(CUdevice device) { return device >= 0 && device < visible_count; }

// In exclusive-process mode, a process locks a file for as long as it has a context on the GPU.
struct Claim {
  int contexts = 0;
  int fd = -1;
};
std::array<Claim, kGpus> claims;

bool claim(CUdevice device) {
  Claim& held = claims.at(static_cast<std::size_t>(device));
  const std::string folder = environment("CUEV_SIM_EXCLUSIVE");
  if (held.contexts == 0 && !folder.empty() && !uses_mps()) {
    const std::string path = cuev::support::format("{}/gpu{}.lock", folder, physical_gpu(device));
    held.fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (::lockf(held.fd, F_TLOCK, 0) != 0) {
      ::close(std::exchange(held.fd, -1));
      return false;
    }
  }
  if (has_mps_server) std::ofstream(mps_file(cuev::support::format("client.{}", ::getpid()))).close();
  ++held.contexts;
  return true;
}

void end(CUctx_st& context) {
  Claim& held = claims.at(static_cast<std::size_t>(context.device));
  if (context.id != 0 && --held.contexts == 0 && held.fd >= 0) ::close(std::exchange(held.fd, -1));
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

bool is_set(const char* variable) { return environment(variable) == "1"; }

int version() {
  static const int number = std::stoi(entries_of("CUEV_SIM_VERSION", "13000").at(0));
  return number;
}

bool started() { return initialised && !forked; }
CUcontext current_green() { return top() != nullptr && top()->primary != nullptr ? top() : nullptr; }
CUcontext current() { return current_green() != nullptr ? top()->primary : top(); }
int physical_gpu(CUdevice device) { return visible.at(static_cast<std::size_t>(device)); }

unsigned long long next_id() {
  static std::atomic<unsigned long long> last{0};
  return ++last;
}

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

CUresult device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(exists(device), CUDA_ERROR_INVALID_DEVICE);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) {
    *value =
        environment("CUEV_SIM_EXCLUSIVE").empty() ? CU_COMPUTEMODE_DEFAULT : CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
  } else if (static_cast<int>(attribute) == kMpsEnabled) {
    SIM_REQUIRE(version() >= 12040, CUDA_ERROR_INVALID_VALUE);
    *value = uses_mps() ? 1 : 0;
  } else {
    *value = environment("CUEV_SIM_LACKS") == std::to_string(attribute) ? 0 : 1;
  }
  return CUDA_SUCCESS;
}

CUresult device_can_access_peer(int* can, CUdevice device, CUdevice peer) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(exists(device) && exists(peer), CUDA_ERROR_INVALID_DEVICE);
  *can = device != peer && !is_set("CUEV_SIM_NO_PEERS") ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult primary_retain(CUcontext* context, CUdevice device) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(exists(device), CUDA_ERROR_INVALID_DEVICE);
  if (environment("CUEV_SIM_STUCK") == std::to_string(physical_gpu(device))) {
    for (;;) ::pause();
  }
  const std::lock_guard lock(state_mutex());
  *context = &primary(device);
  if ((*context)->id == 0) {
    SIM_REQUIRE(claim(device), CUDA_ERROR_DEVICE_UNAVAILABLE);
    (*context)->device = device;
    (*context)->id = next_id();
  }
  ++(*context)->references;
  return CUDA_SUCCESS;
}

CUresult primary_release(CUdevice device) {
  SIM_REQUIRE_STARTED();
  const std::lock_guard lock(state_mutex());
  CUctx_st& context = primary(device);
  if (--context.references != 0) return CUDA_SUCCESS;
  if (const char* seconds = std::getenv("CUEV_SIM_SLOW_RELEASE"))
    std::this_thread::sleep_for(std::chrono::seconds(std::stoi(seconds)));
  end(context);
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
  const std::lock_guard lock(state_mutex());
  SIM_REQUIRE(claim(device), CUDA_ERROR_DEVICE_UNAVAILABLE);
  *context = new CUctx_st;
  (*context)->device = device;
  (*context)->id = next_id();
  return ctx_push(*context);
}

CUresult ctx_get_current(CUcontext* context) {
  SIM_REQUIRE_STARTED();
  *context = top();
  return CUDA_SUCCESS;
}

CUresult ctx_push(CUcontext context) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  SIM_REQUIRE(context->primary == nullptr || !is_gone(context), CUDA_ERROR_CONTEXT_IS_DESTROYED);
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

// A green context is its own converted form. Its resources mean nothing here.
namespace {

using Green = CUgreenCtx_st*;

CUcontext converted(Green green) { return reinterpret_cast<CUcontext>(green); }

CUresult green_create(Green* green, void* /*resources*/, CUdevice device, unsigned /*flags*/) {
  auto* context = new CUctx_st;
  cuev::support::leak_on_purpose(context);
  context->device = device;
  context->id = next_id();
  *green = reinterpret_cast<Green>(context);
  return primary_retain(&context->primary, device);
}

CUresult green_destroy(Green green) {
  const std::lock_guard lock(state_mutex());
  converted(green)->id = 0;
  forget_memory_of(converted(green));
  return primary_release(converted(green)->device);
}

CUresult green_convert(CUcontext* context, Green green) {
  *context = converted(green);
  return CUDA_SUCCESS;
}

CUresult green_stream_create(CUstream* stream, Green green, unsigned /*flags*/, int /*priority*/) {
  *stream = new CUstream_st(converted(green)->primary);
  (*stream)->green = converted(green);
  (*stream)->made_by_green_call = true;
  return CUDA_SUCCESS;
}

CUresult stream_get_contexts(CUstream stream, CUcontext* context, Green* green) {
  SIM_REQUIRE_STARTED();
  SIM_REQUIRE_STREAM(stream);
  *context = resolve(stream)->context;
  *green = reinterpret_cast<Green>(resolve(stream)->green);
  return CUDA_SUCCESS;
}

CUresult stream_get_green(CUstream stream, Green* green) {
  CUcontext context = nullptr;
  return stream_get_contexts(stream, &context, green);
}

}  // namespace

void* find_green_function(std::string_view symbol) {
  const auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
  if (symbol == "cuGreenCtxCreate") return address(green_create);
  if (symbol == "cuGreenCtxDestroy") return address(green_destroy);
  if (symbol == "cuCtxFromGreenCtx") return address(green_convert);
  if (symbol == "cuGreenCtxStreamCreate") return address(green_stream_create);
  if (symbol == "cuStreamGetCtx_v2") return address(stream_get_contexts);
  if (symbol == "cuStreamGetGreenCtx") return address(stream_get_green);
  return nullptr;
}

}  // namespace sim
