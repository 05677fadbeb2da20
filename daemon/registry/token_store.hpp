#pragma once

#include <map>

#include "daemon/registry/object_store.hpp"

namespace cuev::daemon {

// The tokens that `share` has given out. Each keeps its object until it is opened or expires.
class TokenStore {
 public:
  static constexpr std::chrono::minutes kLifetime{10};
  static constexpr std::size_t kMaxTokens = 65536;

  struct Entry {
    Object* object;
    Clock::time_point expires;
  };

  TokenStore(ObjectStore& objects, ChangeSet& changes) : objects_(objects), changes_(changes) {}

  // Throws `LimitExceeded` if there are too many.
  std::uint64_t issue(Object& object, Clock::time_point now);

  // Uses the token up, if it is one for `object`, which goes if nothing else keeps it. Returns whether it
  // was.
  bool redeem(std::uint64_t token, Object& object);
  void put_back(std::uint64_t token, Object& object, Clock::time_point now) { add(token, object, now); }

  void expire(Clock::time_point now);

  [[nodiscard]] const std::map<std::uint64_t, Entry>& all() const { return tokens_; }

  // The object's record already counts it as a user.
  void restore(std::uint64_t token, Object& object, Clock::time_point now) {
    tokens_.emplace(token, Entry{&object, now + kLifetime});
  }

 private:
  void add(std::uint64_t token, Object& object, Clock::time_point now);

  ObjectStore& objects_;
  ChangeSet& changes_;
  std::map<std::uint64_t, Entry> tokens_;  // oldest first
};

}  // namespace cuev::daemon
