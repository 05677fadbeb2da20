// Everything that a daemon holds, at about one moment. It can be far longer than a message, so it travels as
// a descriptor, with a JSON object a line. Like messages, it only ever grows.
#pragma once

#include <vector>

#include "proto/event_state.hpp"
#include "proto/messages.hpp"

namespace cuev::proto {

struct Snapshot {
  struct Daemon {
    std::string version;
    std::uint32_t pid = 0;
    std::uint32_t asker_pid = 0;  // in the daemon's PID namespace, as all of them are
    std::uint64_t uptime_ms = 0;
  };

  struct Usage {
    std::string what;
    std::uint64_t used = 0;
    std::uint64_t limit = 0;
  };

  struct Gpu {
    std::string uuid;
    std::uint64_t ipc_events = 0;
    std::uint64_t ipc_limit = 0;
    std::uint64_t buffer_bytes = 0;
    std::uint64_t busy_ms = 0;  // in its current driver call
  };

  struct Client {
    std::uint64_t id = 0;
    std::uint32_t pid = 0;
    std::string program;
  };

  struct Object {
    std::uint64_t id = 0;
    std::string name;
    Kind kind = Kind::unknown;
    std::string gpu = {};
    bool named = false;  // whether the name still opens it
    bool keep = false;
    std::uint64_t bytes = 0;  // of a buffer, of a channel's slot, or of a queue's segments on the host
    std::uint64_t slots = 0;
    bool latest = false;  // a channel's mode

    std::uint64_t channel = 0;  // that it is a part of
    bool is_part = false;       // it is, or was, a channel's event or any part of a queue
    bool is_ready = false;      // the channel's `ready` event; its other events are consumers'

    // A queue's own `issued` and `completed` count its puts and its gets, and `slots` is its limit of items.
    std::uint64_t queue = 0;  // that it is an event of
    bool is_items = false;    // the one that the producers record; the other is the consumers'
    std::uint64_t gpu_bytes = 0;

    bool timing = false;
    std::uint64_t issued = 0;
    std::uint64_t completed = 0;
    Health health = Health::open;
    BreakReason reason = BreakReason::died;  // if it is broken
  };

  struct Opening {
    std::uint64_t object = 0;
    std::uint64_t client = 0;
    bool recorder = false;
    bool inside_record = false;
    std::uint64_t last_ticket = 0;
    std::uint64_t waiting_for = 0;
    Subject subject = Subject::ticket;
    bool in_loop = false;
    std::uint64_t waiting_ms = 0;
    std::uint64_t blocked_on = 0;
    std::uint64_t blocked_ms = 0;

    std::string role = {};     // of a channel's holder, in its user's words
    std::string awaited = {};  // what it calls its waits on that channel
  };

  // An open that waits for its name.
  struct PendingOpen {
    std::uint64_t client = 0;
    std::string name;
    Kind kind = Kind::unknown;
    std::uint64_t waiting_ms = 0;
  };

  Daemon daemon;
  std::vector<Usage> usage;
  std::vector<Gpu> gpus;
  std::vector<Client> clients;
  std::vector<Object> objects;
  std::vector<Opening> openings;
  std::vector<PendingOpen> pending_opens;
};

support::UniqueFd write_snapshot(Snapshot snapshot);

// Throws `InvalidArgument` if it is malformed.
Snapshot read_snapshot(int fd);

}  // namespace cuev::proto
