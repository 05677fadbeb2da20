// The places that interprocess events live in, and their handles.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>

#include "support/format.hpp"
#include "support/never_destroyed.hpp"
#include "tests/sim/sim.hpp"

namespace sim {
namespace {

constexpr std::size_t kPlaces = 4096;

struct Handle {
  pid_t pid;
  int gpu;
  std::ptrdiff_t index;
};

struct Pool {
  EventPlace* places = nullptr;
  std::vector<EventPlace*> free;
  std::vector<EventPlace*> destroyed_while_pending;
};

std::map<CUcontext, Pool>& pools() {
  static auto* all = new std::map<CUcontext, Pool>;
  return *all;
}

std::string file_of(pid_t pid, int gpu) {
  return cuev::support::format("/dev/shm/cuda.shm.{:x}.{:x}.{:x}", ::geteuid(), pid, gpu + 1);
}

EventPlace* map_places(pid_t pid, int gpu, int flags) {
  const int fd = ::open(file_of(pid, gpu).c_str(), flags | O_RDWR | O_CLOEXEC, 0600);
  if (fd < 0) return nullptr;
  constexpr std::size_t bytes = kPlaces * sizeof(EventPlace);
  void* memory = ::ftruncate(fd, bytes) == 0
                     ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
  ::close(fd);
  return memory != MAP_FAILED ? static_cast<EventPlace*>(memory) : nullptr;
}

bool pending(const EventPlace* place) { return place->completed < place->recorded; }

void await(const EventPlace* place) {
  for (const std::uint64_t wanted = place->recorded; place->completed < wanted;) std::this_thread::yield();
}

}  // namespace

EventPlace* take_place(CUcontext context) {
  const std::lock_guard lock(state_mutex());
  Pool& pool = pools()[context];
  if (pool.places == nullptr) {
    pool.places = map_places(::getpid(), physical_gpu(context->device), O_CREAT);
    for (std::size_t i = 0; pool.places != nullptr && i < kPlaces; ++i) pool.free.push_back(pool.places + i);
  }
  if (pool.free.empty()) {
    // The real driver waits here too, for ever if the recorder died.
    std::for_each(pool.destroyed_while_pending.begin(), pool.destroyed_while_pending.end(), await);
    pool.free.swap(pool.destroyed_while_pending);
  }
  if (pool.free.empty()) return nullptr;
  EventPlace* place = pool.free.back();
  pool.free.pop_back();
  // Strands any stream that has yet to reach its wait for the place's last event.
  place->recorded = 0;
  place->completed = 0;
  return place;
}

void give_back(CUcontext context, EventPlace* place) {
  const std::lock_guard lock(state_mutex());
  Pool& pool = pools()[context];
  (pending(place) ? pool.destroyed_while_pending : pool.free).push_back(place);
}

void forget_events_of(CUcontext context) {
  if (pools().erase(context) > 0) ::unlink(file_of(::getpid(), physical_gpu(context->device)).c_str());
}

CUresult ipc_get_event_handle(CUipcEventHandle* handle, CUevent event) {
  SIM_REQUIRE(event->place != nullptr && !event->imported, CUDA_ERROR_INVALID_VALUE);
  const std::lock_guard lock(state_mutex());
  const Handle contents{::getpid(), physical_gpu(event->context->device),
                        event->place - pools()[event->context].places};
  *handle = {};
  std::memcpy(handle, &contents, sizeof contents);
  return CUDA_SUCCESS;
}

CUresult ipc_open_event_handle(CUevent* event, CUipcEventHandle handle) {
  SIM_REQUIRE_CONTEXT();
  Handle contents{};
  std::memcpy(&contents, &handle, sizeof contents);
  SIM_REQUIRE(contents.pid != ::getpid(), CUDA_ERROR_INVALID_CONTEXT);
  SIM_REQUIRE(contents.gpu == physical_gpu(current()->device), CUDA_ERROR_INVALID_DEVICE);
  EventPlace* places = map_places(contents.pid, contents.gpu, 0);
  SIM_REQUIRE(places != nullptr, CUDA_ERROR_MAP_FAILED);
  *event = new CUevent_st{current(), CU_EVENT_DISABLE_TIMING, places + contents.index, true};
  cuev::support::leak_on_purpose(*event);
  return CUDA_SUCCESS;
}

}  // namespace sim
