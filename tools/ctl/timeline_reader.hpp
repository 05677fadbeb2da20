// A job's timeline, as read from the files of its processes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cuev::ctl {

using EventKey = std::pair<std::uint64_t, std::uint64_t>;

struct Slice {
  std::uint64_t pid;
  std::uint64_t thread;
  std::string action;
  EventKey event;
  std::uint64_t ticket;
  std::uint64_t begin;
  std::optional<std::uint64_t> end = {};
  bool ok = false;
  std::size_t attempts = 1;  // of a wait that timed out and was made again

  [[nodiscard]] bool is_record() const { return action == "record"; }
};

struct Timeline {
  std::map<std::uint64_t, std::string> programs;
  std::map<std::uint64_t, std::uint64_t> streams;  // the pid of each made-up thread
  std::map<EventKey, std::string> names;
  std::vector<Slice> slices;  // the earliest first
  std::size_t skipped_lines = 0;
};

// `source` is a folder of timeline files, or one such file.
Timeline read_timeline(const std::string& source);

}  // namespace cuev::ctl
