#include "daemon/base/linkable_memory.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/statfs.h>

#include "support/format.hpp"

namespace cuev::daemon {
namespace {

// The driver, NCCL and PyTorch need room there too.
constexpr std::size_t kBytesLeftToOthers = std::size_t{256} << 20;

// A GPU cannot pin the pages of a file on a disk.
bool is_memory_with_room(std::size_t bytes) {
  struct statfs system {};
  if (::statfs(kSharedMemoryFolder, &system) != 0 || system.f_type != TMPFS_MAGIC) return false;
  const std::size_t free = system.f_bavail * static_cast<std::size_t>(system.f_bsize);
  return system.f_blocks == 0 || (free >= bytes && free - bytes >= kBytesLeftToOthers);  // 0: it has no limit
}

}  // namespace

support::UniqueFd try_create_linkable_memory(std::size_t bytes) {
  if (!is_memory_with_room(bytes)) return {};
  support::UniqueFd fd(::open(kSharedMemoryFolder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (fd && bytes != 0 && ::fallocate(fd.get(), 0, 0, static_cast<off_t>(bytes)) != 0) fd.reset();
  return fd;
}

bool link_memory(int fd, const std::string& path) {
  const std::string source = support::format("/proc/self/fd/{}", fd);
  return ::linkat(AT_FDCWD, source.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0 ||
         errno == EEXIST;
}

}  // namespace cuev::daemon
