#pragma once

#include <memory>
#include <new>

#include "support/never_destroyed.hpp"

namespace cuev::detail {

// A forked child must touch neither the parent's locks nor its openings, so there the state is never
// destroyed.
template <class State>
bool is_ours(const std::shared_ptr<State>& state) noexcept {
  if (!state) return false;
  if (!state->channel().inherited()) return true;
  support::leak_on_purpose(new (std::nothrow) std::shared_ptr<State>(state));
  return false;
}

}  // namespace cuev::detail
