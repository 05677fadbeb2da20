#pragma once

#include <map>
#include <span>

#include "tools/ctl/daemons.hpp"

namespace cuev::ctl {

using Object = proto::Snapshot::Object;
using Opening = proto::Snapshot::Opening;

// One process, however many connections it has.
struct Process {
  std::uint32_t pid = 0;  // 0 for one that is outside the daemon's PID namespace
  std::string program;
  std::size_t openings = 0;
  std::vector<std::string> roles = {};  // in its user's words, from all of its channels

  // Such as `pid 12 (python)`.
  [[nodiscard]] std::string describe() const;
};

struct Wait {
  enum class By { thread, loop, stream };

  const Process* process;
  By by;
  double seconds;
  const Object* event = nullptr;
  std::uint64_t ticket = 0;
  proto::Subject subject = proto::Subject::ticket;
  std::string_view awaited = {};  // in its user's words, if it has any for the event's channel
  const proto::Snapshot::PendingOpen* open = nullptr;  // instead of an event
};

struct Consumer {
  const Process* process;
  const Object* done;  // its event, with a ticket for each release
  double holding_up;   // the seconds for which somebody has been waiting for a release, or 0
};

inline double seconds_from_ms(std::uint64_t milliseconds) { return static_cast<double>(milliseconds) / 1000; }

const char* name_of(Wait::By by);
const char* name_of(proto::Health health);

// A daemon's snapshot, with its rows linked.
class SnapshotIndex {
 public:
  explicit SnapshotIndex(DaemonSnapshot daemon);
  SnapshotIndex(SnapshotIndex&&) = default;

  [[nodiscard]] const std::string& socket() const { return daemon_.socket; }
  [[nodiscard]] const proto::Snapshot& snapshot() const { return daemon_.snapshot; }
  [[nodiscard]] const std::map<std::uint64_t, Process>& processes() const { return processes_; }
  [[nodiscard]] const Process& process_of(const Opening& opening) const {
    return *clients_.at(opening.client);
  }
  [[nodiscard]] std::span<const Opening> openings_of(const Object& object) const;
  [[nodiscard]] const Object* channel_of(const Object& part) const;
  // Its channel or its queue, or else itself.
  [[nodiscard]] const Object& owner_of(const Object& event) const;
  // A queue's producers, or its consumers.
  [[nodiscard]] std::vector<const Process*> side_of(const Object& queue, bool producers) const;
  [[nodiscard]] std::vector<const Object*> parts_of(const Object& channel) const;
  [[nodiscard]] std::vector<Consumer> consumers_of(const Object& channel) const;

  // Its role in that channel, or else its first; empty if it has none.
  [[nodiscard]] std::string_view role_of(const Process& process, const Object& channel) const;

  // Those that are still pending, the longest first.
  [[nodiscard]] const std::vector<Wait>& waits() const { return waits_; }
  [[nodiscard]] std::vector<const Wait*> waits_on(const Object& object) const;

  // Whether this process is in the daemon's PID namespace.
  [[nodiscard]] bool has_our_pids() const;

  // By a signal or a debugger. That can be told only from the daemon's own PID namespace.
  [[nodiscard]] bool is_stopped(const Process& process) const;

 private:
  void find_roles();
  void find_waits();
  [[nodiscard]] std::string_view awaited_by(const Opening& opening) const;

  DaemonSnapshot daemon_;
  std::map<std::uint64_t, Process> processes_;
  std::map<std::uint64_t, Process*> clients_;
  std::map<std::uint64_t, const Object*> objects_;
  std::multimap<std::uint64_t, const Object*> parts_;
  std::vector<Wait> waits_;
  std::multimap<std::uint64_t, const Wait*> waits_by_object_;  // a part's are its channel's
};

std::vector<SnapshotIndex> index_snapshots(const Options& options);

}  // namespace cuev::ctl
