#include "daemon/socket/stale_files.hpp"

#include "daemon/socket/driver_files.hpp"
#include "proto/socket_path.hpp"

namespace cuev::daemon {
namespace {

namespace fs = std::filesystem;

// A folder that the user chose may hold other programs' lock files too.
bool is_another_lock_file(const fs::path& file, const SocketLock& own) {
  struct stat status {};
  if (file.extension() != SocketLock::kSuffix || ::fstat(own.fd(), &status) != 0 ||
      leads_to(file.c_str(), status)) {
    return false;
  }
  if (::lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != ::geteuid())
    return false;
  if (file.parent_path() == proto::default_folder() && file.filename().native().starts_with("cuevd"))
    return true;
  return DriverFiles::boot_in(file).has_value();
}

void remove_unless_held(fs::path file) {
  std::optional<SocketLock> lock;
  try {
    DriverFiles::remove_listed_in(lock.emplace(file.replace_extension()).fd());
    lock->clear_socket();
  } catch (const AlreadyRunning&) {
    if (lock) lock->keep_file();  // a standby has the socket
  } catch (const Error&) {
    // Expected: something else has the socket's path.
  }
}

}  // namespace

void remove_stale_files_beside(const SocketLock& own) noexcept {
  try {
    for (const auto& entry : fs::directory_iterator(own.path().parent_path())) {
      if (is_another_lock_file(entry.path(), own)) remove_unless_held(entry.path());
    }
  } catch (const std::exception&) {
    // Expected: the folder has been deleted, or cannot be listed.
  }
}

}  // namespace cuev::daemon
