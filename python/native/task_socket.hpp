#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cuev::python {

// The trainer's end of the socket that takes tasks to a loader's worker. It never blocks, since the worker
// may be waiting for the trainer.
class TaskSocket {
 public:
  // The descriptor stays the caller's, and must be open until `close`.
  explicit TaskSocket(int fd) : fd_(fd) {}

  // As `TASK_HEADER` in cuev/torch/_workers/protocol.py describes.
  void send(std::int64_t number, std::string_view payload);

  // Returns how many bytes are left to send.
  std::size_t flush();

  void close();

 private:
  int fd_;
  std::string unsent_;
  std::size_t sent_ = 0;  // of those, so that a long task is not moved for each piece
};

}  // namespace cuev::python
