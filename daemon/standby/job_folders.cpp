#include "daemon/standby/job_folders.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <boost/crc.hpp>
#include <cstdio>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <thread>

#include "daemon/base/linkable_memory.hpp"
#include "daemon/standby/journal.hpp"
#include "daemon/standby/standby.hpp"
#include "proto/liveness.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

namespace fs = std::filesystem;
using support::environment;

// A name goes on with the job's id, how often it has been requeued, a checksum of the socket, and the table's
// id.
constexpr std::string_view kFolderPrefix = "cuev-job-";
constexpr std::string_view kRemovedJob = "removed";  // in place of the id
constexpr const char* kUnusedMark = "unused";
constexpr std::chrono::hours kLongestGapBetweenSteps{24};

struct Run {
  std::string job;
  unsigned restarts = 0;
};

Run own_run() {
  Run run{slurm_job()};
  std::istringstream(environment("SLURM_RESTART_COUNT")) >> run.restarts;
  return run;
}

Run run_of(const fs::path& folder) {
  Run run;
  std::istringstream name(folder.filename().native().substr(kFolderPrefix.size()));
  std::getline(name, run.job, '-') >> run.restarts;
  return run;
}

std::string prefix_for(const std::string& socket) {
  const std::string text = support::format("{} {}", Journal::kFormat, socket);
  boost::crc_32_type checksum;
  checksum.process_bytes(text.data(), text.size());
  const Run run = own_run();
  return support::format("{}{}-{}-{:08x}-", kFolderPrefix, run.job, run.restarts, checksum.checksum());
}

// Any user can put a name there.
std::vector<fs::path> own_folders(std::string_view prefix) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(kSharedMemoryFolder, error), end; entry != end; entry.increment(error)) {
    struct stat status {};
    if (entry->path().filename().native().starts_with(prefix) &&
        ::lstat(entry->path().c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
        status.st_uid == ::geteuid())
      found.push_back(entry->path());
  }
  return found;
}

// The user's SQUEUE_ variables would hide jobs.
std::string command_that_lists_jobs() {
  std::string command;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_"));
    if (name.starts_with("SQUEUE_")) command += support::format("unset {}; ", name);
  }
  return command +
         support::format("exec squeue --all --noheader --format=%A --user={} 2>/dev/null", ::geteuid());
}

// None if Slurm cannot be asked, as in most containers. A list without this very job is no answer either.
std::optional<std::set<std::string>> unfinished_jobs(const std::string& command, const std::string& own_job) {
  // NOLINTNEXTLINE(bugprone-command-processor): it holds no text of the user's but capitals and underscores
  FILE* output = ::popen(command.c_str(), "re");
  if (output == nullptr) return std::nullopt;
  std::set<std::string> jobs;
  for (std::array<char, 64> word{}; std::fscanf(output, "%63s", word.data()) == 1;) jobs.insert(word.data());
  return ::pclose(output) == 0 && jobs.contains(own_job) ? std::optional(jobs) : std::nullopt;
}

// A killed daemon notes no time, so it counts from when another first finds the folder unused.
bool has_long_been_unused(const fs::path& folder) {
  std::error_code unmarked;
  const auto since = fs::last_write_time(folder / kUnusedMark, unmarked);
  if (unmarked) std::ofstream(folder / kUnusedMark, std::ios::app).close();
  return !unmarked && fs::file_time_type::clock::now() - since > kLongestGapBetweenSteps;
}

}  // namespace

std::string slurm_job() {
  const std::string id = environment("SLURM_JOB_ID");
  return id.find_first_not_of("0123456789") == std::string::npos ? id : "";
}

std::vector<fs::path> job_folders_of(const std::string& socket) {
  return slurm_job().empty() ? std::vector<fs::path>() : own_folders(prefix_for(socket));
}

fs::path job_folder_for(const std::string& socket, std::uint64_t table) {
  return fs::path(kSharedMemoryFolder) / support::format("{}{:x}", prefix_for(socket), table);
}

bool is_in_use(const fs::path& folder) {
  const support::UniqueFd table(::open((folder / InheritedFds::kTable).c_str(), O_RDWR | O_CLOEXEC));
  return table ? proto::anyone_is_alive(table.get()) : errno != ENOENT;
}

void note_use_of(const fs::path& folder) { ::unlink((folder / kUnusedMark).c_str()); }

// The rename takes one step, so a death leaves nothing that could be claimed or marked.
void remove_job_folder(const fs::path& folder) noexcept {
  std::error_code ignored;
  const fs::path doomed = run_of(folder).job == kRemovedJob
                              ? folder
                              : folder.parent_path() / support::format("{}{}-{}", kFolderPrefix, kRemovedJob,
                                                                       folder.filename().native());
  fs::rename(folder, doomed, ignored);
  fs::remove_all(doomed, ignored);
}

// The folders are listed first, so each one's job is older than Slurm's answer.
void start_removing_folders_of_ended_jobs() {
  const Run own = own_run();
  if (own.job.empty()) return;
  auto folders = own_folders(kFolderPrefix);
  std::erase_if(folders, [&](const fs::path& folder) {
    const Run run = run_of(folder);
    return (run.job == own.job && run.restarts >= own.restarts) || is_in_use(folder);
  });
  if (folders.empty()) return;
  std::thread([folders = std::move(folders), own, command = command_that_lists_jobs()] {
    const auto jobs = unfinished_jobs(command, own.job);
    for (const fs::path& folder : folders) {
      const std::string job = run_of(folder).job;
      if (is_in_use(folder)) continue;
      if (job == own.job || job == kRemovedJob ||
          (jobs ? !jobs->contains(job) : has_long_been_unused(folder)))
        remove_job_folder(folder);
    }
  }).detach();
}

}  // namespace cuev::daemon
