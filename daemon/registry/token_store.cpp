#include "daemon/registry/token_store.hpp"

#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {

std::uint64_t TokenStore::issue(Object& object, Clock::time_point now) {
  if (tokens_.size() >= kMaxTokens) {
    throw LimitExceeded(
        support::format("{} tokens are waiting to be opened; open them, or let them expire", kMaxTokens));
  }
  const std::uint64_t token = objects_.next_id();
  add(token, object, now);
  return token;
}

void TokenStore::add(std::uint64_t token, Object& object, Clock::time_point now) {
  if (tokens_.emplace(token, Entry{&object, now + kLifetime}).second) ++object.users;
  objects_.mark_changed(object);
  changes_.mark(ChangeSet::Section::tokens, token);
}

bool TokenStore::redeem(std::uint64_t token, Object& object) {
  const auto found = tokens_.find(token);
  if (found == tokens_.end() || found->second.object != &object) return false;
  tokens_.erase(found);
  changes_.mark(ChangeSet::Section::tokens, token);
  objects_.drop_user(&object);
  return true;
}

void TokenStore::expire(Clock::time_point now) {
  while (!tokens_.empty() && tokens_.begin()->second.expires <= now) {
    changes_.mark(ChangeSet::Section::tokens, tokens_.begin()->first);
    objects_.drop_user(tokens_.extract(tokens_.begin()).mapped().object);
  }
}

}  // namespace cuev::daemon
