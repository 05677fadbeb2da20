#include "client/trace/trace_file.hpp"

#include <cerrno>
#include <filesystem>
#include <mutex>
#include <optional>

#include "client/base/warnings.hpp"
#include "client/process/fork.hpp"
#include "client/process/program_name.hpp"
#include "support/format.hpp"
#include "support/standard_fds.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using support::quote;

TraceFile* TraceFile::of_this_process() {
  struct Started {
    std::mutex mutex;
    std::optional<std::unique_ptr<TraceFile>> file;
  };
  Started& started = PerProcess<Started>::get();
  const std::lock_guard lock(started.mutex);
  if (!started.file) started.file = start();
  return started.file->get();
}

std::unique_ptr<TraceFile> TraceFile::start() {
  const std::string folder = support::environment("CUEV_TRACE");
  if (folder.empty()) return nullptr;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  // A pid alone is not unique among containers, or across an exec.
  std::string path =
      support::format("{}/{}{}-XXXXXX{}", folder, proto::kTimelinePrefix, ::getpid(), proto::kTimelineSuffix);
  const support::StandardFdsFilled filled;
  support::UniqueFd file(
      ::mkostemps(path.data(), static_cast<int>(proto::kTimelineSuffix.size()), O_CLOEXEC | O_APPEND));
  if (!file) {
    if (!error) error = {errno, std::generic_category()};
    warn(support::format("cannot write a trace in {}: {}; check CUEV_TRACE", quote(folder), error.message()));
    return nullptr;
  }
  auto trace = std::make_unique<TraceFile>(std::move(path), std::move(file));
  trace->write({.type = "process",
                .version = proto::kTimelineVersion,
                .pid = static_cast<std::uint32_t>(::getpid()),
                .name = program_name()});
  return trace;
}

void TraceFile::write(const proto::TimelineLine& line) {
  if (failed_) return;
  const std::string text = proto::encode(line);
  const ssize_t written = ::write(file_.get(), text.data(), text.size());
  if (written == std::ssize(text) || failed_.exchange(true)) return;
  warn(support::format("the trace in {} ends here: {}", quote(path_),
                       std::generic_category().message(written < 0 ? errno : ENOSPC)));
}

}  // namespace cuev::detail
