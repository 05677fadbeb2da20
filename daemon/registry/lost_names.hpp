#pragma once

#include <set>
#include <string>
#include <string_view>

#include "daemon/registry/change_set.hpp"

namespace cuev::daemon {

// The names of kept objects whose memory went with an earlier daemon, so that whoever asks can be told. Each
// stays until it is used again or removed.
class LostNames {
 public:
  using Names = std::set<std::string, std::less<>>;

  explicit LostNames(ChangeSet& changes) : changes_(changes) {}

  [[nodiscard]] const Names& all() const { return names_; }

  void add(const std::string& name) {
    names_.insert(name);
    changes_.mark(ChangeSet::Section::lost_names, 0);
  }

  void clear() {
    names_.clear();
    changes_.mark(ChangeSet::Section::lost_names, 0);
  }

  // Returns whether it was there.
  bool forget(std::string_view name) {
    const auto found = names_.find(name);
    if (found == names_.end()) return false;
    names_.erase(found);
    changes_.mark(ChangeSet::Section::lost_names, 0);
    return true;
  }

 private:
  ChangeSet& changes_;
  Names names_;
};

}  // namespace cuev::daemon
