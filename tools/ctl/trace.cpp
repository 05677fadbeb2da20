// Joins processes' timelines into one file of the Trace Event Format, which Perfetto opens.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include "proto/timeline.hpp"
#include "support/system_error.hpp"
#include "tools/ctl/commands.hpp"
#include "tools/ctl/output.hpp"

namespace cuev::ctl {
namespace {

namespace fs = std::filesystem;
using proto::TimelineLine;
using support::concat;
using support::quote;
using EventKey = std::pair<std::uint64_t, std::uint64_t>;

// Beyond every real pid. Processes that had the same one are kept this far apart, as are made-up threads.
constexpr std::uint32_t kPidRange = 1 << 22;
constexpr std::uint32_t kFirstLane = 256 * kPidRange;

struct Slice {
  std::uint32_t pid;
  std::uint32_t thread;
  std::string action;
  EventKey event;
  std::uint64_t ticket;
  std::uint64_t begin;
  std::optional<std::uint64_t> end = {};
  bool ok = false;

  [[nodiscard]] bool is_record() const { return action == "record"; }
};

struct Run {
  void read(const fs::path& path);
  void lay_out_loop_waits();

  std::map<std::uint32_t, std::string> programs;
  std::map<std::uint32_t, std::uint32_t> lanes;  // the pid of each made-up thread
  std::map<EventKey, std::string> names;
  std::vector<Slice> slices;
  std::size_t skipped_lines = 0;
};

void Run::read(const fs::path& path) {
  std::ifstream file(path);
  if (!file) support::throw_errno("read ", quote(path.native()));
  std::optional<std::uint32_t> pid;
  std::uint32_t shift = 0;
  std::map<std::uint64_t, std::size_t> open_spans;
  for (std::string text; std::getline(file, text);) {
    const TimelineLine line = proto::decode_timeline_line(text).value_or(TimelineLine{});
    if (line.type == "process" && line.version > proto::kTimelineVersion)
      throw InvalidArgument(quote(path.native()) +
                            " is from a newer release of cuev; use that release's cuevctl");
    if (line.type == "process" && !pid) {
      while (!programs.emplace(line.pid + shift, line.name).second) shift += kPidRange;
      pid = line.pid + shift;
    } else if (line.type.empty() || !pid) {
      ++skipped_lines;
    } else if (line.type == "event") {
      names[{line.table, line.object}] = line.name;
    } else if (line.type == "begin") {
      open_spans[line.span] = slices.size();
      slices.push_back({*pid,
                        line.thread != 0 ? line.thread + shift : 0,
                        line.action,
                        {line.table, line.object},
                        line.ticket,
                        line.ns});
    } else if (line.type == "end" && open_spans.contains(line.span)) {
      Slice& slice = slices[open_spans.extract(line.span).mapped()];
      slice.end = std::max(line.ns, slice.begin);
      slice.ok = line.ok;
      if (slice.is_record()) slice.ticket = line.ticket;
    }
  }
}

// They overlap, and one thread's slices may only nest.
void Run::lay_out_loop_waits() {
  std::map<std::uint32_t, std::multimap<std::uint64_t, std::uint32_t>> free_from;  // by pid
  for (Slice& slice : slices) {
    if (slice.thread != 0) continue;
    auto& free = free_from[slice.pid];
    const bool reuses = !free.empty() && free.begin()->first < slice.begin;
    slice.thread =
        reuses ? free.extract(free.begin()).mapped() : kFirstLane + static_cast<std::uint32_t>(lanes.size());
    lanes[slice.thread] = slice.pid;
    free.emplace(slice.end.value_or(UINT64_MAX), slice.thread);
  }
}

Run read_run(const std::string& folder) {
  std::error_code error;
  std::vector<fs::path> paths;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(proto::kTimelinePrefix) && name.ends_with(proto::kTimelineSuffix))
      paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  Run run;
  for (const fs::path& path : paths) run.read(path);
  if (run.programs.empty()) {
    throw NotFound(concat("there is no trace in ", quote(folder), error ? ": " + error.message() : "",
                          "; run the job with CUEV_TRACE set to that folder"));
  }
  std::ranges::sort(run.slices, {}, &Slice::begin);
  run.lay_out_loop_waits();
  return run;
}

class Writer {
 public:
  Writer(Run& run, std::ostream& out)
      : run_(run), out_(out), origin_(run.slices.empty() ? 0 : run.slices.front().begin) {}

  // Returns the number of arrows.
  std::size_t write() {
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
    for (const auto& [pid, program] : run_.programs)
      emit({{"ph", "M"}, {"name", "process_name"}, {"pid", pid}, {"args", {{"name", program}}}});
    for (const auto& [thread, pid] : run_.lanes)
      emit({{"ph", "M"},
            {"name", "thread_name"},
            {"pid", pid},
            {"tid", thread},
            {"args", {{"name", "event loop"}}}});
    std::map<std::pair<EventKey, std::uint64_t>, const Slice*> records;
    for (const Slice& slice : run_.slices) {
      emit_slice(slice);
      if (slice.is_record() && slice.ok) records[{slice.event, slice.ticket}] = &slice;
    }
    for (const Slice& wait : run_.slices) {
      const auto record = records.find({wait.event, wait.ticket});
      if (!wait.is_record() && wait.ok && record != records.end()) emit_arrow(*record->second, wait);
    }
    out_ << "\n]}\n";
    return arrows_;
  }

 private:
  static double microseconds(std::uint64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1000; }

  [[nodiscard]] Json at(const char* phase, const Slice& slice, std::uint64_t time,
                        const std::string& name) const {
    return {{"ph", phase},      {"cat", "cuev"},       {"name", name},
            {"pid", slice.pid}, {"tid", slice.thread}, {"ts", microseconds(time - origin_)}};
  }

  void emit(const Json& entry) { out_ << std::exchange(separator_, ",\n") << text_of(entry); }

  void emit_slice(const Slice& slice) {
    const std::string& name = run_.names[slice.event];
    Json entry = at(slice.end ? "X" : "B", slice, slice.begin, concat(slice.action, ' ', name));
    if (slice.end) entry["dur"] = microseconds(*slice.end - slice.begin);
    entry["args"] = {{"event", name},
                     {"outcome", slice.ok    ? "ok"
                                 : slice.end ? "given up or failed"
                                             : "unfinished"}};
    if (slice.ticket != 0) entry["args"]["ticket"] = slice.ticket;
    emit(entry);
  }

  // Each end binds to the slice around it, and the first must come first. A wait's end is sure to be later
  // than its record's start.
  void emit_arrow(const Slice& record, const Slice& wait) {
    constexpr std::uint64_t inset = 10;
    Json tail = at("s", record, std::min(record.begin + inset, *record.end), "ticket");
    Json head = at("f", wait, std::max(*wait.end, wait.begin + inset) - inset, "ticket");
    tail["id"] = head["id"] = ++arrows_;
    head["bp"] = "e";
    emit(tail);
    emit(head);
  }

  Run& run_;
  std::ostream& out_;
  std::uint64_t origin_;
  const char* separator_ = "\n";
  std::size_t arrows_ = 0;
};

}  // namespace

void trace(const Options& options, const std::string& folder, const std::string& output) {
  if (output.ends_with(proto::kTimelineSuffix))
    throw InvalidArgument(quote(output) +
                          " is named like a process's own trace; choose a name that ends in .json");
  Run run = read_run(folder);
  std::ofstream file(output);
  const std::size_t arrows = file ? Writer(run, file).write() : 0;
  if (!file.flush()) support::throw_errno("write ", quote(output));

  const auto records = static_cast<std::size_t>(std::ranges::count_if(run.slices, &Slice::is_record));
  const std::size_t waits = run.slices.size() - records;
  if (options.json) {
    return print({{"output", output},
                  {"processes", run.programs.size()},
                  {"records", records},
                  {"waits", waits},
                  {"arrows", arrows},
                  {"skipped_lines", run.skipped_lines}});
  }
  std::cout << "Wrote " << quote(output) << ": " << run.programs.size() << " process(es), " << records
            << " record(s), " << waits << " wait(s) and " << arrows << " arrow(s).\n";
  if (run.skipped_lines != 0) std::cerr << "cuevctl: skipped " << run.skipped_lines << " damaged line(s)\n";
}

}  // namespace cuev::ctl
