#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <utility>

namespace cuev::daemon {

// Which of the registry's records in the journal are out of date. Whatever changes one must mark it.
class ChangeSet {
 public:
  enum class Section { objects, tokens, clients };
  using Keys = std::set<std::pair<Section, std::uint64_t>>;

  // It starts off, since a daemon with no standby has no journal.
  void track(bool wanted) {
    keys_.reset();
    if (wanted) keys_.emplace();
  }

  void mark(Section section, std::uint64_t id) {
    if (keys_) keys_->emplace(section, id);
  }

  [[nodiscard]] bool empty() const { return !keys_ || keys_->empty(); }
  Keys take() { return keys_ ? std::exchange(*keys_, {}) : Keys(); }

 private:
  std::optional<Keys> keys_;
};

}  // namespace cuev::daemon
