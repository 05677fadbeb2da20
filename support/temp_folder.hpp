#pragma once

#include <cstdlib>
#include <filesystem>

#include "support/system_error.hpp"

namespace cuev::support {

// A private folder that goes with everything in it. Not under $TMPDIR, which may be too long for a socket.
class TempFolder {
 public:
  TempFolder() {
    std::string pattern = "/tmp/cuev-tmp-XXXXXX";
    if (::mkdtemp(pattern.data()) == nullptr) throw_errno("create a temporary folder");
    path_ = pattern;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace cuev::support
