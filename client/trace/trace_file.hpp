#pragma once

#include <atomic>
#include <memory>

#include "proto/timeline.hpp"
#include "support/unique_fd.hpp"

namespace cuev::detail {

// This process's file under $CUEV_TRACE. A job must not fail for the sake of its trace, so trouble is logged,
// once, and ends only the trace.
class TraceFile {
 public:
  // Null unless $CUEV_TRACE was set when this process first asked.
  static TraceFile* of_this_process();
  TraceFile(std::string path, support::UniqueFd file) : path_(std::move(path)), file_(std::move(file)) {}

  void write(const proto::TimelineLine& line);
  std::uint64_t next_span() { return ++last_span_; }

 private:
  static std::unique_ptr<TraceFile> start();

  std::string path_;
  support::UniqueFd file_;
  std::atomic<std::uint64_t> last_span_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace cuev::detail
