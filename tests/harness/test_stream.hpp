#pragma once

#include <cuev/cuev.hpp>

#include "driver/memory.hpp"
#include "driver/work_stream.hpp"
#include "tests/harness/processes.hpp"

namespace cuev::test {

// Where a process does its work in order: a stream on a GPU, or with no GPU the calling thread.
// A test's own process never makes a GPU stream, since it could then fork no more CUDA children.
class TestStream {
 public:
  explicit TestStream(std::optional<int> gpu);

  [[nodiscard]] CUstream get() const { return stream_ ? stream_->get() : nullptr; }
  [[nodiscard]] StreamOrHost where() const { return stream_ ? StreamOrHost(get()) : host; }

  Ticket record(const SharedEvent& event) const;
  void block(const SharedEvent& event, Ticket ticket) const;

  // Later work waits for the signal.
  void hold_until(const Signal& signal);

  // The stream raises a signal in two steps, since the first may wait for work that is held up.
  [[nodiscard]] static CUdeviceptr reach(const Signal& signal);
  void raise(CUdeviceptr signal) const;

  void store(void* cell, std::uint64_t value);

  // The result is there once `finish` has returned.
  const std::uint64_t& load(const void* cell);

  void finish() const;

  // Whether the queued work is still unfinished after ample time for it.
  [[nodiscard]] bool is_held_up() const;

 private:
  std::uint64_t& next_word();

  std::optional<driver::WorkStream> stream_;
  std::uint64_t* staging_;
  std::size_t used_ = 0;
};

// On GPU 0, for a stream that must not be destroyed, since it is stuck or its context has gone.
inline TestStream& lasting_stream() { return make_leaked<TestStream>(0); }

// Reads pinned memory on a stream by way of its GPU, since a copy from host to host would make the thread
// wait. Make it while the stream's context is current, and before any work is held up.
class PinnedReader {
 public:
  // Large enough that the driver does not copy it at the call.
  static constexpr std::size_t kBytes = 256 << 10;

  explicit PinnedReader(TestStream& stream);

  // Uploads `kBytes`. Their first word is there once the stream has finished.
  const std::uint64_t& read(const void* pinned) const;

 private:
  TestStream& stream_;
  CUdeviceptr scratch_ = 0;
};

// A kernel that does nothing, or with the name "trap" one that faults. Make it before any work is held up.
class Kernel {
 public:
  explicit Kernel(const std::string& name);
  void launch(const TestStream& stream) const;

 private:
  CUfunction function_ = nullptr;
};

// Work captured from a stream, which can be replayed on it.
class Graph {
 public:
  Graph(const TestStream& stream, const std::function<void()>& work);
  void replay() const;

 private:
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

// A process that records once on GPU 0. The record stays pending until `gate`, and then the process exits.
Child fork_gated_recorder(const SharedEvent& event, const Signal& gate);

}  // namespace cuev::test
