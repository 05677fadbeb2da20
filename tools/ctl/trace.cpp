// Writes a job's timeline as one file of the Trace Event Format, which Perfetto opens.

#include <fstream>
#include <iostream>

#include "proto/timeline.hpp"
#include "support/format.hpp"
#include "support/system_error.hpp"
#include "support/text.hpp"
#include "tools/ctl/commands.hpp"
#include "tools/ctl/output.hpp"
#include "tools/ctl/timeline_reader.hpp"

namespace cuev::ctl {
namespace {

using support::quote;

class TraceWriter {
 public:
  TraceWriter(Timeline& timeline, std::ostream& out)
      : timeline_(timeline),
        out_(out),
        origin_(timeline.slices.empty() ? 0 : timeline.slices.front().begin) {}

  // Returns the number of arrows.
  std::size_t write() {
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
    for (const auto& [pid, program] : timeline_.programs)
      emit({{"ph", "M"}, {"name", "process_name"}, {"pid", pid}, {"args", {{"name", program}}}});
    for (const auto& [thread, pid] : timeline_.streams)
      emit({{"ph", "M"},
            {"name", "thread_name"},
            {"pid", pid},
            {"tid", thread},
            {"args", {{"name", "event loop"}}}});
    std::map<std::pair<EventKey, std::uint64_t>, const Slice*> records;
    for (const Slice& slice : timeline_.slices) {
      emit_slice(slice);
      if (slice.is_record() && slice.ok) records[{slice.event, slice.ticket}] = &slice;
    }
    for (const Slice& wait : timeline_.slices) {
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
    const std::string& name = timeline_.names[slice.event];
    Json entry = at(slice.end ? "X" : "B", slice, slice.begin, support::format("{} {}", slice.action, name));
    if (slice.end) entry["dur"] = microseconds(*slice.end - slice.begin);
    entry["args"] = {{"event", name},
                     {"outcome", slice.ok    ? "ok"
                                 : slice.end ? "given up or failed"
                                             : "unfinished"}};
    if (slice.ticket != 0) entry["args"]["ticket"] = slice.ticket;
    if (slice.attempts > 1) entry["args"]["attempts"] = slice.attempts;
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

  Timeline& timeline_;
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
  Timeline timeline = read_timeline(folder);
  const bool is_piped = output == "-";
  std::ofstream file;
  if (!is_piped) file.open(output);
  std::ostream& out = is_piped ? std::cout : file;
  const std::size_t arrows = out ? TraceWriter(timeline, out).write() : 0;
  const std::string target = is_piped ? "standard output" : quote(output);
  if (!out.flush()) support::throw_errno("write {}", target);

  std::ostream& summary = is_piped ? std::cerr : std::cout;
  const auto records = static_cast<std::size_t>(std::ranges::count_if(timeline.slices, &Slice::is_record));
  const std::size_t waits = timeline.slices.size() - records;
  if (options.json) {
    summary << text_of({{"output", output},
                        {"processes", timeline.programs.size()},
                        {"records", records},
                        {"waits", waits},
                        {"arrows", arrows},
                        {"skipped_lines", timeline.skipped_lines}})
            << '\n';
    return;
  }
  summary << "Wrote " << target << ": " << timeline.programs.size() << " process(es), " << records
          << " record(s), " << waits << " wait(s) and " << arrows << " arrow(s).\n";
  if (timeline.skipped_lines != 0)
    std::cerr << "cuevctl: skipped " << timeline.skipped_lines << " damaged line(s)\n";
}

}  // namespace cuev::ctl
