#pragma once

#include <fcntl.h>

#include <array>

#include "support/unique_fd.hpp"

namespace cuev::support {

// Fills whichever of descriptors 0 to 2 are closed, for a scope. One of ours that landed there would get
// whatever the program prints.
class StandardFdsFilled {
 public:
  StandardFdsFilled() {
    for (UniqueFd& filler : fillers_) {
      filler.reset(::open("/", O_PATH | O_CLOEXEC));
      if (filler.get() > STDERR_FILENO) filler.reset();
      if (!filler) break;
    }
  }

 private:
  std::array<UniqueFd, 3> fillers_;
};

}  // namespace cuev::support
