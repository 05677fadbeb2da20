#include "proto/liveness.hpp"

#include <fcntl.h>

#include "support/format.hpp"
#include "support/system_error.hpp"

namespace cuev::proto {
namespace {

enum class Lock { process = 0, family = 1 };

struct flock byte_of(std::uint64_t client, Lock lock) {
  struct flock range {};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(2 * client) + static_cast<off_t>(lock);
  range.l_len = 1;
  return range;
}

// A failed test counts as held: nobody is declared dead without the kernel's word.
bool is_held(int fd, int test, struct flock range) {
  return ::fcntl(fd, test, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace

support::UniqueFd open_for_client(int table_fd, std::uint64_t client) {
  support::UniqueFd fd(::open(support::format("/proc/self/fd/{}", table_fd).c_str(), O_RDWR | O_CLOEXEC));
  auto range = byte_of(client, Lock::family);
  if (!fd || ::fcntl(fd.get(), F_OFD_SETLK, &range) != 0) {
    support::throw_errno("reopen cuevd's table through /proc for a new client");
  }
  ::lseek(fd.get(), 0, SEEK_END);  // where a stray write harms nothing
  return fd;
}

void take_process_lock(int table_fd, std::uint64_t client) {
  auto range = byte_of(client, Lock::process);
  if (::fcntl(table_fd, F_SETLK, &range) != 0) support::throw_errno("lock cuevd's table");
}

void take_daemon_lock(int table_fd) {
  auto range = byte_of(0, Lock::family);
  if (::fcntl(table_fd, F_OFD_SETLK, &range) != 0) support::throw_errno("lock the table");
}

// The kernel hides an owner's locks from it, so each kind is tested in the name of the other kind of owner.
bool process_is_alive(int table_fd, std::uint64_t client) {
  return is_held(table_fd, F_OFD_GETLK, byte_of(client, Lock::process));
}

bool family_is_alive(int table_fd, std::uint64_t client) {
  return is_held(table_fd, F_GETLK, byte_of(client, Lock::family));
}

bool anyone_is_alive(int table_fd) {
  auto range = byte_of(0, Lock::process);
  range.l_len = 0;  // to the end
  return is_held(table_fd, F_OFD_GETLK, range);
}

}  // namespace cuev::proto
