#include "client/process/program_name.hpp"

#include <cerrno>

#include "support/grow_only_list.hpp"
#include "support/never_destroyed.hpp"

namespace cuev::detail {
namespace {

// Older ones stay, since another thread may be reading one.
constinit support::NeverDestroyed<support::GrowOnlyList<std::string>> chosen_names;

}  // namespace

std::string program_name() {
  const auto newest = chosen_names->begin();
  return newest != chosen_names->end() ? *newest : program_invocation_short_name;
}

void set_program_name(std::string_view name) { chosen_names->add(std::string(name)); }

}  // namespace cuev::detail
