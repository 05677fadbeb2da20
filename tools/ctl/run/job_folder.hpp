#pragma once

#include <filesystem>
#include <string>

#include "support/unique_fd.hpp"

namespace cuev::ctl {

// A job's private folder. It is locked while this process or a fork of it lives, so that a later job can tell
// that it was abandoned.
class JobFolder {
 public:
  // Makes it beside the socket that the job would otherwise have used, and removes the abandoned ones there.
  explicit JobFolder(const std::filesystem::path& usual_socket);
  JobFolder(const JobFolder&) = delete;
  JobFolder& operator=(const JobFolder&) = delete;
  ~JobFolder() { remove(); }

  static bool has_such_a_name(const std::filesystem::path& path);
  static std::filesystem::path socket_in(const std::filesystem::path& folder) {
    return folder / "cuevd.sock";
  }

  [[nodiscard]] std::string socket() const { return socket_in(path_); }
  [[nodiscard]] std::string log() const { return path_ / "cuevd.log"; }
  [[nodiscard]] std::filesystem::path mps() const { return path_ / "mps"; }

  void remove() const noexcept;

 private:
  std::filesystem::path path_;
  support::UniqueFd lock_;
};

}  // namespace cuev::ctl
