#pragma once

#include <cstdint>
#include <string>

#include "client/timeline.hpp"

namespace cuev::detail {

// Who is told of one hold's records and waits: the process's timeline, a profiler, or as a rule nobody.
struct Audience {
  Audience(std::uint64_t table_id, std::uint64_t object_id, const std::string& event_name);

  Timeline* timeline;
  bool has_profiler;
  bool present;
  std::uint64_t table;
  std::uint64_t object;
  const std::string& name;
};

// One record or wait, from its start to the end of this object. With no audience it costs a branch.
class Span {
 public:
  enum class Kind { record, wait, wait_in_loop };

  Span(const Audience& audience, Kind kind, const char* action, std::uint64_t ticket)
      : audience_(audience), kind_(kind) {
    if (audience.present) begin(action, ticket);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (audience_.present) end();
  }

  void succeed() { ok_ = true; }
  std::uint64_t succeed(std::uint64_t recorded) {
    ok_ = true;
    return recorded_ = recorded;
  }

 private:
  void begin(const char* action, std::uint64_t ticket);
  void end() noexcept;

  const Audience& audience_;
  Kind kind_;
  bool ok_ = false;
  std::uint64_t recorded_ = 0;
  std::uint64_t id_ = 0;
  std::uint64_t range_ = 0;
};

}  // namespace cuev::detail
