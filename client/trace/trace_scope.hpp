#pragma once

#include <cstdint>
#include <string>

#include "client/trace/trace_file.hpp"

namespace cuev::detail {

// Who is told of one opening's records and waits: the process's trace file, a profiler, or as a rule nobody.
struct TraceSinks {
  TraceSinks(std::uint64_t table_id, std::uint64_t object_id, const std::string& event_name);

  TraceFile* file;
  bool has_profiler;
  bool present;
  std::uint64_t table;
  std::uint64_t object;
  const std::string& name;
};

// One record or wait, from its start to the end of this object. With no sinks it costs a branch.
class TraceScope {
 public:
  enum class Kind { record, wait, wait_in_loop };

  TraceScope(const TraceSinks& sinks, Kind kind, const char* action, std::uint64_t ticket)
      : sinks_(sinks), kind_(kind) {
    if (sinks.present) begin(action, ticket);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() {
    if (sinks_.present) end();
  }

  void succeed() { ok_ = true; }
  std::uint64_t succeed(std::uint64_t recorded) {
    ok_ = true;
    return recorded_ = recorded;
  }

 private:
  void begin(const char* action, std::uint64_t ticket);
  void end() noexcept;

  const TraceSinks& sinks_;
  Kind kind_;
  bool ok_ = false;
  std::uint64_t recorded_ = 0;
  std::uint64_t id_ = 0;
  std::uint64_t range_ = 0;
};

}  // namespace cuev::detail
