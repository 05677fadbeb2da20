#include "daemon/standby/job_store.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "daemon/base/linkable_memory.hpp"
#include "daemon/registry/registry_records.hpp"
#include "daemon/standby/job_folders.hpp"
#include "daemon/standby/journal.hpp"
#include "proto/liveness.hpp"
#include "support/deadline.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

namespace fs = std::filesystem;

// A step's processes are killed together, but one that has used a GPU takes a while to go.
constexpr std::chrono::seconds kLongestDeath{2};
constexpr const char* kObjects = "objects";
// The last of these makes the folder count.
constexpr std::array kEssentials{InheritedFds::kTable, InheritedFds::kJournal[0], InheritedFds::kJournal[1]};

support::UniqueFd open_file(const fs::path& path) {
  return support::UniqueFd(::open(path.c_str(), O_RDWR | O_CLOEXEC));
}

std::vector<std::string> objects_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder / kObjects, error), end; entry != end; entry.increment(error))
    names.push_back(kObjects / entry->path().filename());
  return names;
}

std::optional<InheritedFds> open_and_lock(const fs::path& folder) {
  std::map<std::string, support::UniqueFd> fds;
  for (const char* name : kEssentials) {
    fds[name] = open_file(folder / name);
    if (!fds[name]) return std::nullopt;
  }
  const int table = fds.at(InheritedFds::kTable).get();
  for (const support::Deadline deadline(kLongestDeath); proto::anyone_is_alive(table);) {
    if (deadline.passed()) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  if (!Journal::try_lock(fds.at(InheritedFds::kJournal[0]).get())) return std::nullopt;
  proto::take_daemon_lock(table);
  note_use_of(folder);
  for (const std::string& name : objects_in(folder)) fds[name] = open_file(folder / name);
  return InheritedFds(std::move(fds));
}

std::vector<std::string> kept_names_in(const fs::path& folder) {
  Journal::Files files{open_file(folder / InheritedFds::kJournal[0]),
                       open_file(folder / InheritedFds::kJournal[1])};
  nlohmann::json saved;
  try {
    const Journal journal(std::move(files), saved);
    return kept_names(saved);
  } catch (const std::exception&) {
    return {};  // it is missing or damaged
  }
}

bool make_own_folder(const fs::path& path) {
  struct stat status {};
  ::mkdir(path.c_str(), 0700);
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::geteuid();
}

}  // namespace

bool JobStore::is_needed() { return !slurm_job().empty() && !support::environment("SLURM_STEP_ID").empty(); }

std::optional<InheritedFds> JobStore::claim(const std::string& socket) {
  const auto folders = job_folders_of(socket);
  return folders.size() == 1 ? open_and_lock(folders.front()) : std::nullopt;
}

std::vector<std::string> JobStore::discard(const std::string& socket) {
  std::vector<std::string> names;
  for (const fs::path& folder : job_folders_of(socket)) {
    std::ranges::move(kept_names_in(folder), std::back_inserter(names));
    remove_job_folder(folder);
  }
  return names;
}

JobStore::JobStore(const std::string& socket, std::uint64_t table)
    : folder_(job_folder_for(socket, table)), is_inherited_(::access(folder_.c_str(), F_OK) == 0) {}

void JobStore::open(const std::set<std::string>& names,
                    const std::function<SharedFd(const std::string&)>& fd_for) {
  is_open_ = make_own_folder(folder_) && make_own_folder(folder_ / kObjects) &&
             make_own_folder((folder_ / InheritedFds::kJournal[0]).parent_path());
  if (!is_open_) return;
  for (const std::string& name : objects_in(folder_)) {
    if (!names.contains(name)) update(name, nullptr);
  }
  for (const std::string& name : names) {
    if (name.starts_with(kObjects)) update(name, fd_for(name));
  }
  const auto link = [&](const char* name) {
    const SharedFd fd = fd_for(name);
    return fd && link_memory(fd->get(), folder_ / name);
  };
  if (!std::ranges::all_of(kEssentials, link)) remove();
}

// Memory that cannot be linked is missed when the folder is claimed.
void JobStore::update(const std::string& name, const SharedFd& fd) const {
  if (!is_open_ || !name.starts_with(kObjects)) return;
  if (fd) {
    link_memory(fd->get(), folder_ / name);
  } else {
    ::unlink((folder_ / name).c_str());
  }
}

void JobStore::remove() {
  is_open_ = false;
  remove_job_folder(folder_);
}

}  // namespace cuev::daemon
