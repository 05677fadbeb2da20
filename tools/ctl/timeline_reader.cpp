#include "tools/ctl/timeline_reader.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "proto/timeline.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"

namespace cuev::ctl {
namespace {

namespace fs = std::filesystem;
using proto::TimelineLine;
using support::quote;

// Beyond every real pid. Processes that had the same one are kept this far apart, as are made-up threads.
constexpr std::uint64_t kPidRange = 1 << 22;
constexpr std::uint64_t kFirstStream = 256 * kPidRange;

// In nanoseconds. A wait that is made again sooner than this goes on, as it does for `why`.
constexpr std::uint64_t kLongestGap = 100'000'000;

// The lines of one process, which last until the next "process" line.
class ProcessReader {
 public:
  ProcessReader(Timeline& timeline, const TimelineLine& first) : timeline_(timeline), pid_(first.pid) {
    while (!timeline.programs.emplace(pid_ + shift_, first.name).second) shift_ += kPidRange;
  }

  void add(const TimelineLine& line) {
    if (line.type == "event") {
      timeline_.names[{line.table, line.object}] = line.name;
    } else if (line.type == "begin") {
      open_spans_[line.span] = timeline_.slices.size();
      timeline_.slices.push_back({.pid = pid_ + shift_,
                                  .thread = line.thread != 0 ? line.thread + shift_ : 0,
                                  .action = line.action,
                                  .event = {line.table, line.object},
                                  .ticket = line.ticket,
                                  .begin = line.ns});
    } else if (line.type == "end" && open_spans_.contains(line.span)) {
      Slice& slice = timeline_.slices[open_spans_.extract(line.span).mapped()];
      slice.end = std::max(line.ns, slice.begin);
      slice.ok = line.ok;
      if (slice.is_record()) slice.ticket = line.ticket;
    }
  }

 private:
  Timeline& timeline_;
  std::uint64_t pid_;
  std::uint64_t shift_ = 0;
  std::map<std::uint64_t, std::size_t> open_spans_;
};

void read_file(Timeline& timeline, const fs::path& path) {
  std::ifstream file(path);
  if (!file) support::throw_errno("read {}", quote(path.native()));
  std::optional<ProcessReader> process;
  for (std::string text; std::getline(file, text);) {
    for (const std::string_view piece : proto::split_timeline_text(text)) {
      const TimelineLine line = proto::decode_timeline_line(piece).value_or(TimelineLine{});
      if (line.type == "process" && line.version > proto::kTimelineVersion) {
        throw InvalidArgument(quote(path.native()) +
                              " is from a newer release of cuev; use that release's cuevctl");
      }
      if (line.type == "process") {
        process.emplace(timeline, line);
      } else if (line.type.empty() || !process) {
        ++timeline.skipped_lines;
      } else {
        process->add(line);
      }
    }
  }
}

// Joins the attempts at each wait of one thread, or of one process's event loops.
class AttemptJoiner {
 public:
  // Returns whether `slice` has become a part of an earlier one. Slices come in order.
  bool absorb(Slice& slice) {
    const bool must_nest = slice.thread != 0;
    if (must_nest && slice.begin < busy_until_) return false;  // it is inside another call
    busy_until_ = slice.end.value_or(UINT64_MAX);
    if (slice.is_record()) return false;

    Slice* const earlier = latest_[key_of(slice)];
    if (earlier == nullptr || !is_resumed_by(*earlier, slice)) {
      latest_[key_of(slice)] = &slice;
      if (must_nest) in_order_.push_back(&slice);
      return false;
    }
    // The waits since then are inside it now, and so may not grow beyond it.
    for (; must_nest && in_order_.back() != earlier; in_order_.pop_back())
      latest_.erase(key_of(*in_order_.back()));
    earlier->end = slice.end;
    earlier->ok = slice.ok;
    ++earlier->attempts;
    return true;
  }

 private:
  using Key = std::tuple<EventKey, std::uint64_t, std::string>;

  static Key key_of(const Slice& wait) { return {wait.event, wait.ticket, wait.action}; }
  static bool is_resumed_by(const Slice& wait, const Slice& next) {
    return !wait.ok && wait.end && *wait.end <= next.begin && next.begin - *wait.end < kLongestGap;
  }

  std::uint64_t busy_until_ = 0;
  std::map<Key, Slice*> latest_;
  std::vector<const Slice*> in_order_;
};

void join_attempts(Timeline& timeline) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, AttemptJoiner> threads;
  for (Slice& slice : timeline.slices) {
    if (threads[{slice.pid, slice.thread}].absorb(slice)) slice.attempts = 0;
  }
  std::erase_if(timeline.slices, [](const Slice& slice) { return slice.attempts == 0; });
}

// They overlap, and one thread's slices may only nest.
void lay_out_loop_waits(Timeline& timeline) {
  std::map<std::uint64_t, std::multimap<std::uint64_t, std::uint64_t>> free_from;  // by pid
  for (Slice& slice : timeline.slices) {
    if (slice.thread != 0) continue;
    auto& free = free_from[slice.pid];
    const bool reuses = !free.empty() && free.begin()->first < slice.begin;
    slice.thread = reuses ? free.extract(free.begin()).mapped() : kFirstStream + timeline.streams.size();
    timeline.streams[slice.thread] = slice.pid;
    free.emplace(slice.end.value_or(UINT64_MAX), slice.thread);
  }
}

}  // namespace

Timeline read_timeline(const std::string& source) {
  std::error_code error;
  std::vector<fs::path> paths;
  if (fs::is_regular_file(source, error)) {
    paths.emplace_back(source);
  } else {
    for (const auto& entry : fs::directory_iterator(source, error)) {
      const std::string name = entry.path().filename();
      if (name.starts_with(proto::kTimelinePrefix) && name.ends_with(proto::kTimelineSuffix))
        paths.push_back(entry.path());
    }
  }
  std::ranges::sort(paths);
  Timeline timeline;
  for (const fs::path& path : paths) read_file(timeline, path);
  if (timeline.programs.empty()) {
    throw NotFound(
        support::format("there is no trace in {}{}; run the job with CUEV_TRACE set to that folder",
                        quote(source), error ? ": " + error.message() : ""));
  }
  std::ranges::sort(timeline.slices, {}, &Slice::begin);
  join_attempts(timeline);
  lay_out_loop_waits(timeline);
  return timeline;
}

}  // namespace cuev::ctl
