// Between two steps of a Slurm job, no process is left to hold the daemon's descriptors. So a daemon in a
// step also links them into a folder (job_folders.hpp), by the names that a standby knows them by. The job's
// next daemon opens those files, and carries on from the journal as a standby would.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "daemon/base/response.hpp"
#include "daemon/standby/standby.hpp"

namespace cuev::daemon {

class JobStore {
 public:
  // Whether this process is in a step, and so will be killed before its job ends.
  static bool is_needed();

  // The files of the job's last daemon on that socket, with the table and the journal locked. None if it left
  // none, or if some of its clients live on: they have gone on without a daemon, and cannot come back to one.
  // Call it with the socket's lock.
  static std::optional<InheritedFds> claim(const std::string& socket);

  // For what cannot be claimed, or a later daemon would bring back names that this one has given out again.
  // Returns the names that were kept there.
  static std::vector<std::string> discard(const std::string& socket);

  JobStore(const std::string& socket, std::uint64_t table);

  // Whether an earlier daemon made the folder.
  [[nodiscard]] bool is_inherited() const { return is_inherited_; }
  [[nodiscard]] bool is_open() const { return is_open_; }

  // Makes the folder hold those of `names` that can be linked, and nothing else. It stays closed if the table
  // or the journal cannot be.
  void open(const std::set<std::string>& names, const std::function<SharedFd(const std::string&)>& fd_for);

  // Null removes it.
  void update(const std::string& name, const SharedFd& fd) const;

  // For good, and also what an earlier daemon left.
  void remove();

 private:
  std::filesystem::path folder_;
  bool is_inherited_;
  bool is_open_ = false;
};

}  // namespace cuev::daemon
