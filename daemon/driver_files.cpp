#include "daemon/driver_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <chrono>
#include <cuev/errors.hpp>

#include "daemon/log.hpp"
#include "driver/files.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;
using support::concat;

// Three times the driver's file.
constexpr std::uint64_t kRoomNeeded = 256 << 10;
// A file's time comes from a coarse clock, and so may be a little early.
constexpr auto kEarliest = -20ms;
constexpr auto kLatest = 1s;

void remove_file(const std::filesystem::path& file) {
  if (::unlink(file.c_str()) == 0) log::debug("removed ", support::quote(file.native()));
}

void remove_if_same(const std::string& name, std::uint64_t inode) {
  const auto file = driver::file_named(name);
  struct stat status {};
  if (file && ::lstat(file->c_str(), &status) == 0 && status.st_ino == inode) remove_file(*file);
}

void remove_if_made_then(pid_t pid, std::chrono::nanoseconds time) {
  for (const auto& file : driver::files_of(pid)) {
    struct statx status {};
    if (::statx(AT_FDCWD, file.c_str(), AT_SYMLINK_NOFOLLOW, STATX_BTIME | STATX_CTIME, &status) != 0)
      continue;
    const auto made = (status.stx_mask & STATX_BTIME) != 0 ? status.stx_btime : status.stx_ctime;
    const auto after = std::chrono::seconds(made.tv_sec) + std::chrono::nanoseconds(made.tv_nsec) - time;
    if (after >= kEarliest && after <= kLatest) remove_file(file);
  }
}

void remove_listed(const std::string& list) {
  std::istringstream words(list);
  std::string kind;
  std::string subject;
  for (std::uint64_t number = 0; words >> kind >> subject >> number;) {
    if (kind == "file") remove_if_same(subject, number);
    if (kind == "coming") remove_if_made_then(std::atoi(subject.c_str()), std::chrono::nanoseconds(number));
  }
}

std::string list_mapped() {
  std::string list;
  for (const auto& [file, inode] : driver::mapped_files()) {
    list += concat("file ", file.filename().native(), ' ', inode, '\n');
  }
  return list;
}

// Or /dev/shm filling up later would end some client with SIGBUS.
void allocate_pages(const std::filesystem::path& file) {
  const support::UniqueFd fd(::open(file.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  struct stat status {};
  if (fd && ::fstat(fd.get(), &status) == 0) ::fallocate(fd.get(), 0, 0, status.st_size);
}

}  // namespace

void DriverFiles::take_over(int lock_file) {
  std::string list(std::size_t{64} << 10, '\0');
  list.resize(
      static_cast<std::size_t>(std::max<ssize_t>(::pread(lock_file, list.data(), list.size(), 0), 0)));
  remove_listed(list);
  const std::lock_guard lock(mutex_);
  list_.reset(::fcntl(lock_file, F_DUPFD_CLOEXEC, 0));
  save();
}

void DriverFiles::expect_one() {
  struct statvfs space {};
  if (::statvfs(driver::kFilesFolder, &space) == 0 && space.f_blocks != 0 &&
      space.f_bavail * space.f_frsize < kRoomNeeded) {
    throw LimitExceeded(concat("the daemon's /dev/shm is full, and ipc events need ", kRoomNeeded >> 10,
                               " KiB there; free some, enlarge it (docker run --shm-size), or use counters"));
  }
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::lock_guard lock(mutex_);
  ++expected_;
  coming_ += concat("coming ", ::getpid(), ' ', now.count(), '\n');
  save();
}

void DriverFiles::note() {
  for (const auto& [file, inode] : driver::mapped_files()) allocate_pages(file);
  const std::lock_guard lock(mutex_);
  mapped_ = list_mapped();
  if (--expected_ == 0) coming_.clear();
  save();
}

void DriverFiles::remove_own() {
  const std::lock_guard lock(mutex_);
  remove_listed(mapped_ + coming_);
}

void DriverFiles::save() const {
  const std::string list = mapped_ + coming_;
  const auto bytes = static_cast<ssize_t>(list.size());
  if (list_ &&
      (::pwrite(list_.get(), list.data(), list.size(), 0) != bytes || ::ftruncate(list_.get(), bytes) != 0)) {
    log::warn("cannot list the driver's files in the lock file; a kill would leave them in /dev/shm");
  }
}

}  // namespace cuev::daemon
