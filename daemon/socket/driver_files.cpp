#include "daemon/socket/driver_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <array>
#include <chrono>
#include <cuev/errors.hpp>
#include <fstream>
#include <sstream>

#include "daemon/base/log.hpp"
#include "driver/files.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kFirstWords = "cuevd boot ";
// Three times the driver's file.
constexpr std::uint64_t kRoomNeeded = 256 << 10;
// A file's time comes from a coarse clock, and so may be a little early.
constexpr auto kEarliest = -20ms;
constexpr auto kLatest = 1s;

void remove_file(const std::filesystem::path& file) {
  if (::unlink(file.c_str()) == 0) log::debug("removed {}", support::quote(file.native()));
}

struct Identity {
  std::uint64_t inode = 0;
  std::chrono::nanoseconds made{};  // or last changed, where the kernel keeps no such time
  bool has_birth = false;
};

Identity identify(const std::filesystem::path& file) {
  struct statx status {};
  if (::statx(AT_FDCWD, file.c_str(), AT_SYMLINK_NOFOLLOW, STATX_INO | STATX_BTIME | STATX_CTIME, &status) !=
      0)
    return {};
  const bool has_birth = (status.stx_mask & STATX_BTIME) != 0;
  const auto time = has_birth ? status.stx_btime : status.stx_ctime;
  return {status.stx_ino, std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec),
          has_birth};
}

// Inodes start again with each mount of /dev/shm, so the time counts too.
std::string fingerprint(const std::filesystem::path& file) {
  const Identity identity = identify(file);
  return support::format("{}-{}", identity.inode, identity.has_birth ? identity.made.count() : 0);
}

void remove_if_made_then(pid_t pid, std::chrono::nanoseconds time) {
  for (const auto& file : driver::files_of(pid)) {
    const auto after = identify(file).made - time;
    if (after >= kEarliest && after <= kLatest) remove_file(file);
  }
}

void remove_listed(const std::string& list) {
  std::istringstream words(list);
  for (std::string kind, subject, detail; words >> kind >> subject >> detail;) {
    const auto file = driver::file_named(subject);
    if (kind == "file" && file && fingerprint(*file) == detail) remove_file(*file);
    pid_t pid = 0;
    std::int64_t time = 0;
    if (kind == "coming" && std::istringstream(subject) >> pid && std::istringstream(detail) >> time)
      remove_if_made_then(pid, std::chrono::nanoseconds(time));
  }
}

std::string list_mapped() {
  std::string list;
  for (const auto& file : driver::mapped_files())
    list += support::format("file {} {}\n", file.filename().native(), fingerprint(file));
  return list;
}

bool are_one_file(int first, int second) {
  std::array<struct stat, 2> status{};
  return ::fstat(first, &status[0]) == 0 && ::fstat(second, &status[1]) == 0 &&
         status[0].st_dev == status[1].st_dev && status[0].st_ino == status[1].st_ino;
}

// Or /dev/shm filling up later would end some client with SIGBUS.
void allocate_pages(const std::filesystem::path& file) {
  const support::UniqueFd fd(::open(file.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  struct stat status {};
  if (fd && ::fstat(fd.get(), &status) == 0) ::fallocate(fd.get(), 0, 0, status.st_size);
}

}  // namespace

std::string DriverFiles::this_boot() {
  std::string id = "unknown";
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

std::optional<std::string> DriverFiles::boot_in(const std::string& lock_file) {
  std::array<char, 64> line{};
  std::ifstream(lock_file).getline(line.data(), line.size());
  const std::string_view first = line.data();
  return first.starts_with(kFirstWords) ? std::optional(std::string(first.substr(kFirstWords.size())))
                                        : std::nullopt;
}

void DriverFiles::remove_listed_in(int lock_file) {
  std::string list(std::size_t{64} << 10, '\0');
  list.resize(
      static_cast<std::size_t>(std::max<ssize_t>(::pread(lock_file, list.data(), list.size(), 0), 0)));
  remove_listed(list);
}

void DriverFiles::take_over(int lock_file) {
  const std::lock_guard lock(mutex_);
  if (are_one_file(lock_file, list_.get())) return;  // it was only out of reach for a while
  remove_listed_in(lock_file);
  list_.reset(::fcntl(lock_file, F_DUPFD_CLOEXEC, 0));
  save();
}

void DriverFiles::before_first_event() {
  struct statvfs space {};
  if (::statvfs(driver::kFilesFolder, &space) == 0 && space.f_blocks != 0 &&
      space.f_bavail * space.f_frsize < kRoomNeeded) {
    throw LimitExceeded(support::format(
        "the daemon's /dev/shm is full, and ipc events need {} KiB there; free some, enlarge it "
        "(docker run --shm-size), or use counters",
        kRoomNeeded >> 10));
  }
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  const std::lock_guard lock(mutex_);
  ++expected_;
  coming_ += support::format("coming {} {}\n", ::getpid(), now.count());
  save();
}

void DriverFiles::after_first_event() {
  for (const auto& file : driver::mapped_files()) allocate_pages(file);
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
  const std::string list = support::format("{}{}\n{}{}", kFirstWords, this_boot(), mapped_, coming_);
  const auto bytes = static_cast<ssize_t>(list.size());
  if (list_ &&
      (::pwrite(list_.get(), list.data(), list.size(), 0) != bytes || ::ftruncate(list_.get(), bytes) != 0)) {
    log::warn("cannot list the driver's files in the lock file; a kill would leave them in /dev/shm");
  }
}

}  // namespace cuev::daemon
