#pragma once

#include <cstdint>
#include <set>
#include <utility>

namespace cuev::daemon {

// Which of the registry's records in the journal are out of date. Whatever changes one must mark it.
class ChangeSet {
 public:
  enum class Section { objects, tokens, clients, lost_names };  // the last is one record
  using Keys = std::set<std::pair<Section, std::uint64_t>>;

  // It starts off, since a daemon with no standby has no journal.
  void track(bool wanted) {
    keys_.clear();
    is_tracking_ = wanted;
  }

  void mark(Section section, std::uint64_t id) {
    if (is_tracking_) keys_.emplace(section, id);
  }

  [[nodiscard]] bool empty() const { return keys_.empty(); }
  Keys take() { return std::exchange(keys_, {}); }

 private:
  Keys keys_;
  bool is_tracking_ = false;
};

}  // namespace cuev::daemon
