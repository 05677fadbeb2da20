#include "daemon/registry/similar_names.hpp"

#include <algorithm>

namespace cuev::daemon {
namespace {

constexpr std::size_t kMostSuggested = 3;

char lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

bool alike(char one, char other) { return lower(one) == lower(other); }

// Whether that many letters added, dropped, changed or swapped turn one into the other. With so few edits,
// trying each is far quicker than a table of distances, which matters for 60,000 names.
bool within_edits(std::string_view one, std::string_view other, std::size_t edits) {
  if (std::max(one.size(), other.size()) - std::min(one.size(), other.size()) > edits) return false;
  const auto same = static_cast<std::size_t>(std::ranges::mismatch(one, other, alike).in1 - one.begin());
  one.remove_prefix(same);
  other.remove_prefix(same);
  if (one.empty() || other.empty()) return true;
  if (edits-- == 0) return false;
  const bool swapped =
      one.size() > 1 && other.size() > 1 && alike(one[0], other[1]) && alike(one[1], other[0]);
  return within_edits(one.substr(1), other.substr(1), edits) || within_edits(one.substr(1), other, edits) ||
         within_edits(one, other.substr(1), edits) ||
         (swapped && within_edits(one.substr(2), other.substr(2), edits));
}

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('/') + 1); }

}  // namespace

SimilarNames::SimilarNames(std::string_view missing)
    : missing_(missing), most_edits_(std::min<std::size_t>(missing.size() / 3, 2)) {}

void SimilarNames::consider(std::string_view name) {
  std::size_t distance = 0;
  while (distance <= most_edits_ && !within_edits(missing_, name, distance)) ++distance;
  // The right name under another job's prefix counts too.
  if (distance > most_edits_ && last_part(name) != last_part(missing_)) return;
  const std::pair entry(distance, name);
  best_.insert(std::ranges::lower_bound(best_, entry), entry);
  if (best_.size() > kMostSuggested) best_.pop_back();
}

std::vector<std::string> SimilarNames::best() const {
  std::vector<std::string> names;
  names.reserve(best_.size());
  for (const auto& [distance, name] : best_) names.emplace_back(name);
  return names;
}

}  // namespace cuev::daemon
