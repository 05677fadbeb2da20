// A stand-in for libcuda.so.1 with two GPUs, so that the CUDA paths run where there is no GPU. Streams are
// threads and GPU memory is host memory. Where the real driver's behaviour is undefined, this one is unkind.
//
//   CUDA_MPS_PIPE_DIRECTORY      the process is a client of the stand-in for MPS there, if that runs
//   CUDA_VISIBLE_DEVICES         numbers, or names as `nvidia-smi -L` prints them
//   CUEV_SIM_CGROUP=0            hides all but these GPUs and renumbers them, as a device cgroup does
//   CUEV_SIM_CRASHES=1           cuInit ends the process
//   CUEV_SIM_EXCLUSIVE=<folder>  exclusive-process mode, among the processes that name this folder
//   CUEV_SIM_IGNORE_WAITS=1      streams do not wait
//   CUEV_SIM_LACKS=<number>      the GPUs lack this attribute
//   CUEV_SIM_MIG=1               the GPUs are MIG instances
//   CUEV_SIM_MPS=1               the process is a client of MPS
//   CUEV_SIM_NO_PEERS=1          neither GPU can reach the other's memory
//   CUEV_SIM_REFUSES=peers       cuMemSetAccess refuses a peer, as it does one too many
//   CUEV_SIM_REFUSES=rdma        cuMemCreate refuses what the GPU says that it supports
//   CUEV_SIM_SLOW_RELEASE=6      the last release of a primary context takes this many seconds
//   CUEV_SIM_STUCK=0             making a context on this GPU never returns
//   CUEV_SIM_VERSION=12080       the driver is that of CUDA 12.8, and not of 13.0
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "driver/api.hpp"

namespace sim {

// One place in an exporter's file under /dev/shm.
struct EventPlace {
  std::atomic<std::uint64_t> recorded;
  std::atomic<std::uint64_t> completed;
};

struct Operation {
  enum class Kind {
    nothing,
    copy,
    fill,
    wait,
    write,
    complete,
    stamp,
    clock,
    fault,
    callback
  } kind = Kind::nothing;
  void* target = nullptr;
  const void* source = nullptr;
  std::uint64_t value = 0;
  unsigned char filler = 0;
};

// Where one record of a process's own event lands: first the time, then the record's number.
struct Timestamp {
  std::atomic<std::uint64_t> number;
  std::chrono::steady_clock::time_point time;
};

// Null unless a green context is current. What is made then ends with it.
CUcontext current_green();

}  // namespace sim

// What was captured, as steps that each queue something on a stream. It is its own executable form.
struct CUgraph_st {
  std::vector<std::function<void(CUstream)>> steps;
  std::atomic<bool> spoiled{false};
};

struct CUstream_st {
  explicit CUstream_st(CUcontext owner);

  // Blocks while the queue is full, and allocates nothing.
  void push(const sim::Operation& operation);
  bool idle();
  void drain();

  CUcontext context;
  unsigned long long life;  // the id that its context had
  unsigned long long id;
  CUcontext green = nullptr;
  bool made_by_green_call = false;  // cuGreenCtxStreamCreate
  std::atomic<CUgraph> capturing{nullptr};

 private:
  [[noreturn]] void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<sim::Operation, 1020> queue_;
  std::uint64_t pushed_ = 0;
  std::uint64_t done_ = 0;
};

struct CUevent_st {
  CUcontext context;
  unsigned flags;
  sim::EventPlace* place = nullptr;  // of an interprocess event
  bool imported = false;
  std::atomic<std::uint64_t> latest_stamp{0};  // of any other
  CUcontext green = sim::current_green();
};

struct CUctx_st {
  CUdevice device = 0;
  std::atomic<unsigned long long> id{0};  // 0 while inactive
  std::atomic<bool> faulted{false};
  int references = 0;
  std::vector<CUstream> streams;
  CUstream legacy = nullptr;
  CUcontext primary = nullptr;  // of a green context
};

namespace sim {

#define SIM_DECLARE(member, symbol, version) std::remove_pointer_t<PFN_##symbol##_v##version> member;
CUEV_DRIVER_FUNCTIONS(SIM_DECLARE)
#undef SIM_DECLARE

#define SIM_REQUIRE(condition, error) \
  if (!(condition)) return (error)
#define SIM_REQUIRE_STARTED() SIM_REQUIRE(sim::started(), CUDA_ERROR_NOT_INITIALIZED)
#define SIM_REQUIRE_CONTEXT()                                                                    \
  SIM_REQUIRE_STARTED();                                                                         \
  SIM_REQUIRE(sim::current() != nullptr && sim::current()->id != 0, CUDA_ERROR_INVALID_CONTEXT); \
  SIM_REQUIRE(!sim::current()->faulted, CUDA_ERROR_LAUNCH_FAILED)
// The driver would read freed memory.
#define SIM_REQUIRE_STREAM(stream) SIM_REQUIRE(!sim::is_destroyed(stream), CUDA_ERROR_INVALID_HANDLE)
// For the calls that spoil another thread's capture, unless this one has relaxed that.
#define SIM_REQUIRE_NO_CAPTURE() \
  SIM_REQUIRE(sim::is_relaxed() || !sim::spoil_captures(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

std::recursive_mutex& state_mutex();
bool is_set(const char* variable);
int version();
bool started();
unsigned long long next_id();
CUcontext current();  // for a green context, its primary one
void* find_green_function(std::string_view symbol);
int physical_gpu(CUdevice device);
CUstream resolve(CUstream stream);
bool is_destroyed(CUstream stream);
inline bool is_gone(CUcontext green) { return green != nullptr && green->id == 0; }
void drain(CUcontext context);
bool is_relaxed();
bool spoil_captures();
bool is_registered(CUdeviceptr address);
bool may_access(CUdevice device, const void* address);
void forget_memory_of(CUcontext context);
EventPlace* take_place(CUcontext context);
void give_back(CUcontext context, EventPlace* place);
void forget_events_of(CUcontext context);

}  // namespace sim
