#pragma once

#include <csignal>
#include <vector>

namespace cuev::ctl {

inline sigset_t set_of(const std::vector<int>& signals) {
  sigset_t set{};
  for (const int number : signals) ::sigaddset(&set, number);
  return set;
}

}  // namespace cuev::ctl
