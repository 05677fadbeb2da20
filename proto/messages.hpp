// Control messages: one JSON object a line. Releases meet on one machine, so fields are only ever added, an
// unknown field is ignored, and a missing one has the default given here. A message that
// would be misread without its newer fields says which version it `needs`.
#pragma once

#include <array>
#include <cstdint>
#include <cuev/errors.hpp>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

#include "proto/ring.hpp"

namespace cuev::proto {

// Since version 2, a client knows that an `ipc` event can be without its handle.
inline constexpr std::uint32_t kVersion = 2;

inline constexpr std::size_t kLongestDescription = 300;

enum class Op {
  unknown,
  hello,
  create,
  open,
  close,
  share,
  remove,
  broken,
  describe,  // these two are about a `channel`, and have no reply
  saw_end,
  snapshot,  // these two need no hello, so whoever only looks on is no client
  break_by_name,
  offer,     // from a GPU helper, which from then on takes the daemon's requests for that `gpu`
  stand_by,  // from a standby, which from then on gets the daemon's descriptors
};

// Who may be able to make what the daemon cannot.
enum class Maker : std::uint8_t { unknown, helper, client };

enum class Kind : std::uint8_t { unknown, ipc, counter, buffer, channel };

inline constexpr std::array kKindNames{"unknown", "ipc", "counter", "buffer", "channel"};
constexpr const char* name_of(Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

// What users call a kind. An open asks for one of these three.
constexpr std::string_view noun(Kind kind) {
  return kind == Kind::buffer ? "buffer" : kind == Kind::channel ? "channel" : "event";
}

struct Request {
  std::uint64_t id = 0;  // chosen by the client; also names the hold that a create or an open gives
  std::uint32_t version = kVersion;  // the sender's
  std::uint32_t needs = 0;
  Op op = Op::unknown;
  std::string program = {};  // hello, break
  std::string domain = {};   // hello, stand_by: see proto/domain.hpp
  std::uint32_t format = 0;  // stand_by: that of the journal which it can read

  std::optional<std::string> name = {};  // create, open, remove, break
  Kind kind = Kind::unknown;             // create; in an open, only its noun counts
  std::string gpu = {};                  // create
  std::uint64_t bytes = 0;               // create
  bool recorder = false;                 // create, open
  bool keep = false;                     // create
  bool exist_ok = false;                 // create
  bool timing = false;                   // create
  bool self_made = false;                // create: nobody else may use the `gpu`, so there is no handle,
  bool has_fd = false;                   // and a buffer's memory comes with the request
  bool wait = false;                     // open: answer only once the name exists
  bool suggest = false;  // open: if the name is missing, give similar ones. That searches them all

  std::uint64_t table = 0;   // open without a name: the object's table,
  std::uint64_t object = 0;  // its id,
  std::uint64_t token = 0;   // and the token to use up, if any

  RingShape shape = {};       // create a channel, from these objects of `table`:
  std::uint64_t ready = 0;    // an event
  std::uint64_t buffer = 0;   // and the slots' memory
  std::uint64_t channel = 0;  // open: become its producer; create an event: become its consumer

  bool has_cursors = false;  // a create of a channel, or a join: the client follows ring.hpp as it is now

  std::string role = {};     // describe: what the client is, in its user's words,
  std::string awaited = {};  // and what it waits for

  std::uint64_t hold = 0;  // share; close and broken, which have no reply
  bool linger = false;     // close: give up the name now; a second close follows when GPU work has retired
  bool cancel = false;     // close: the client stopped waiting, so undo the request and put back its `token`
};

struct Reply {
  std::uint64_t id = 0;
  std::uint32_t needs = 0;
  std::string error = {};  // the type of the failure; empty on success
  std::string message = {};
  int cuda_code = 0;
  Maker maker = Maker::unknown;
  bool has_fd = false;  // a descriptor travels with the first byte

  std::uint64_t table = 0;  // hello
  std::uint64_t client = 0;
  std::uint32_t events = 0;
  std::uint32_t holders = 0;
  std::uint32_t clients = 0;
  bool has_gates = false;
  bool wants_standby = false;  // in the client's domain

  std::uint64_t object = 0;  // create, open
  std::string name = {};
  Kind kind = Kind::unknown;
  std::string gpu = {};
  std::uint64_t bytes = 0;
  std::uint32_t slot = 0;
  std::uint32_t holder = 0;
  std::uint64_t base = 0;
  bool timing = false;  // the descriptor is that of its stamps

  RingShape shape = {};  // of a channel
  std::uint64_t ready = 0;
  std::uint64_t buffer = 0;
  bool is_early = false;       // open a queue: it waited for the name, so the first messages are kept for it
  std::uint32_t expected = 0;  // to a new producer: how many opened it so
  std::uint32_t consumer = 0;  // of a new consumer,
  std::uint64_t others = 0;    // and the set of entries that live consumers have

  std::uint64_t token = 0;  // share

  IpcHandle handle = {};  // from a GPU helper
};

// The daemon cannot use a GPU. A client that cannot act on that shows the message.
class Referral : public InvalidArgument {
 public:
  Referral(const std::string& message, Maker maker) : InvalidArgument(message), maker_(maker) {}
  [[nodiscard]] Maker maker() const { return maker_; }

 private:
  Maker maker_;
};

std::string encode(const Request& request);
std::string encode(const Reply& reply);

// These throw `InvalidArgument` for anything but a well-formed message.
Request decode_request(std::string_view line);
Reply decode_reply(std::string_view line);

// Throws `InvalidArgument` if a message from `sender` needs a newer version than `reader` has.
void check_version(std::uint32_t needs, const char* sender, const char* reader);

// Carry an error across the socket with its type.
Reply failure(std::uint64_t id, const std::exception& error);
void throw_if_failed(const Reply& reply);

// Throws `InvalidArgument` unless `name` is 1 to 200 bytes of UTF-8 with no control characters.
void check_name(std::string_view name);

}  // namespace cuev::proto
