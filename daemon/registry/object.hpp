// The registry's plain data: an event, a buffer, a channel or a queue, and each opening of one.
#pragma once

#include <array>
#include <boost/container/small_vector.hpp>
#include <map>
#include <set>

#include "daemon/base/response.hpp"
#include "daemon/registry/object_resources.hpp"
#include "proto/event_state.hpp"
#include "proto/queue.hpp"

namespace cuev::daemon {

struct Object;

// One opening of an object by one client.
struct Opening {
  Object* object;
  ClientId client;
  std::uint64_t id;      // of the request that made it
  std::uint32_t holder;  // its entry in the table, for an event
  bool holds_name : 1 = true;
  bool set_keep : 1 = false;
  bool used_token : 1 = false;
  bool produces : 1 = false;  // of a channel's `ready` event, or of a queue
  bool created : 1 = false;
  bool consumes : 1 = false;  // of a channel or a queue: its process has joined as a consumer
};

// How an opening ends.
enum class Leaving { closed, gone, cancelled };

// A client's own words for its part in a channel.
struct RoleDescription {
  std::string role;
  std::string awaited;
};

// A channel keeps these objects alive.
struct ChannelParts {
  proto::RingShape shape;
  Object* ready;
  Object* buffer;
  bool has_cursors;
  // By consumer index. Each stays until another consumer takes the index.
  std::array<Object*, proto::kMaxConsumers> done = {};
  bool had_producer = false;
  std::uint32_t early_openers = 0;
  std::map<ClientId, RoleDescription> descriptions = {};
  std::set<ClientId> saw_end = {};

  // `ready`, and then the consumers' events.
  [[nodiscard]] std::vector<Object*> events() const {
    std::vector<Object*> all{ready};
    for (Object* event : done) {
      if (event != nullptr) all.push_back(event);
    }
    return all;
  }
};

// All are null for an entry that is free, and the last two for a segment that has no GPU memory.
struct QueueSegment {
  Object* host = nullptr;
  Object* gpu = nullptr;
  Object* filled = nullptr;
};

// A queue keeps these objects alive.
struct QueueParts {
  using NewcomerKey = std::pair<ClientId, std::uint64_t>;  // a client and its opening, or 0 and a token

  struct Newcomer {
    enum class Sort : std::uint8_t {
      opener,
      token_holder,  // somebody meant it to use the queue, and it may take a while to start
      sharer,        // it has handed the queue on, and may be about to start further producers
    };

    Sort sort = Sort::opener;
    std::optional<Clock::time_point> until = {};  // when that while is over
  };

  Object* items = nullptr;
  Object* room = nullptr;
  std::vector<QueueSegment> segments = {};  // by entry
  std::map<NewcomerKey, Newcomer> newcomers = {};
  std::map<std::uint32_t, Clock::time_point> expected_ends = {};  // by pid, until when
  support::Mapping control = {};

  [[nodiscard]] proto::QueueState state() const {
    return proto::QueueState(*static_cast<proto::QueueMemory*>(control.get_address()));
  }
  [[nodiscard]] std::uint64_t bytes_on(Object* QueueSegment::*side) const;
  [[nodiscard]] std::vector<Object*> all() const {
    std::vector<Object*> parts{items, room};
    for (const QueueSegment& segment : segments)
      parts.insert(parts.end(), {segment.host, segment.gpu, segment.filled});
    std::erase(parts, nullptr);
    return parts;
  }
};

// A word more here or in `Opening` costs a megabyte for 60,000 events, so rarer facts are kept elsewhere.
struct Object {
  proto::EventRef ref;  // `generation` is the id of any object; the rest is for events
  std::string name;
  ResourcesPtr resources;
  boost::container::small_vector<Opening*, 1> openings;
  std::unique_ptr<ChannelParts> parts;
  std::unique_ptr<QueueParts> queue;
  std::uint32_t users = 0;  // the tokens, channels, queues, producers and consumers that keep it
  proto::Kind kind = proto::Kind::unknown;
  proto::Health ending = proto::Health::open;  // how the latest recorder to leave did so
  bool named : 1 = true;
  bool keep : 1 = false;
  bool quarantined : 1 = false;
  bool is_part : 1 = false;  // made for a channel or a queue, and not by the user

  [[nodiscard]] std::uint64_t id() const { return ref.generation; }
  [[nodiscard]] bool in_use() const { return !openings.empty() || users > 0; }
  [[nodiscard]] bool is_event() const { return proto::noun(kind) == "event"; }
  [[nodiscard]] bool has_timing() const { return is_event() && resources && resources->memory; }

  // Null if it has none.
  [[nodiscard]] SharedFd memory() const {
    return resources && resources->memory ? SharedFd(resources, &resources->memory) : nullptr;
  }
};

inline std::uint64_t QueueParts::bytes_on(Object* QueueSegment::*side) const {
  std::uint64_t bytes = 0;
  for (const QueueSegment& segment : segments) {
    if (const Object* buffer = segment.*side) bytes += buffer->resources->bytes;
  }
  return bytes;
}

}  // namespace cuev::daemon
