// The daemon's state, in two files of shared memory that its standbys hold too. The newer file has a line of
// JSON with the whole state, and then a merge patch (RFC 7386) for each change. A line that a death cut short
// does not count. Once the patches outweigh the state, the other file starts afresh.
//
// Whoever has the POSIX lock on the first file is the daemon, so only one process ever writes.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>

#include "support/unique_fd.hpp"

namespace cuev::daemon {

class Journal {
 public:
  // A daemon takes only standbys that have the same.
  static constexpr std::uint32_t kFormat = 1;

  using Files = std::array<support::UniqueFd, 2>;

  // `linkable` is as for `allocate_host_buffer`.
  explicit Journal(bool linkable = false);

  static bool has_writer(int first_file);
  static bool try_lock(int first_file);

  // For the process that has just locked them. `state` becomes null if the journal has been ended.
  Journal(Files files, nlohmann::json& state, bool linkable = false);

  // Closing any other descriptor of the first file would drop the lock.
  [[nodiscard]] const Files& files() const { return files_; }

  [[nodiscard]] bool wants_rewrite() const;
  void rewrite(nlohmann::json state);
  void append(const nlohmann::json& patch);

  // Tells the standbys that there is nothing to take over.
  void end() noexcept;

 private:
  Files files_;
  bool is_linkable_;
  std::uint64_t epoch_ = 0;  // its lowest bit is the file in use
  std::size_t state_bytes_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace cuev::daemon
