#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cuev::daemon {

// Keeps the few names that a missing one is most likely a typo for.
class SimilarNames {
 public:
  explicit SimilarNames(std::string_view missing);

  // The text must outlive this object.
  void consider(std::string_view name);

  // The most similar first.
  [[nodiscard]] std::vector<std::string> best() const;

 private:
  std::string_view missing_;
  std::size_t most_edits_;
  std::vector<std::pair<std::size_t, std::string_view>> best_;  // by distance
};

}  // namespace cuev::daemon
