#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace cuev::support {

// glibc has `gettid` and `tgkill` only from 2.30.
inline pid_t thread_id() { return static_cast<pid_t>(::syscall(SYS_gettid)); }

// False if this process has no such thread.
inline bool signal_thread(pid_t thread, int signal) {
  return ::syscall(SYS_tgkill, ::getpid(), thread, signal) == 0;
}

}  // namespace cuev::support
