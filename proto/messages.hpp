// Control messages: one JSON object a line. Releases meet on one machine, so fields are only ever added, an
// unknown field is ignored, and a missing one has the default given here. A message that would be misread
// without its newer fields says which version it `needs`. messages.cpp has the keys.
#pragma once

#include <array>
#include <cstdint>
#include <cuev/errors.hpp>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "proto/ring.hpp"
#include "proto/table.hpp"

namespace cuev::proto {

// Since version 2, a client knows that an `ipc` event can be without its handle.
inline constexpr std::uint32_t kVersion = 2;

inline constexpr std::size_t kLongestDescription = 300;

enum class Kind : std::uint8_t { unknown, ipc, counter, buffer, channel, queue };

inline constexpr std::array kKindNames{"unknown", "ipc", "counter", "buffer", "channel", "queue"};
constexpr const char* name_of(Kind kind) { return kKindNames.at(static_cast<std::size_t>(kind)); }

// What users call a kind. An open asks for one of these four.
constexpr std::string_view noun(Kind kind) {
  return kind == Kind::buffer || kind == Kind::channel || kind == Kind::queue ? name_of(kind) : "event";
}

// Throws `InvalidArgument` unless `name` is 1 to 200 bytes of UTF-8 with no control characters.
void check_name(std::string_view name);

// Throws `InvalidArgument` if a message from `sender` needs a newer version than `reader` has.
void check_version(std::uint32_t needs, const char* sender, const char* reader);

// ---- Failures

// Who may be able to make what the daemon cannot.
enum class Maker : std::uint8_t { unknown, helper, client };

// The daemon cannot use a GPU. A client that cannot act on that shows the message.
class Referral : public InvalidArgument {
 public:
  Referral(const std::string& message, Maker maker) : InvalidArgument(message), maker_(maker) {}
  [[nodiscard]] Maker maker() const { return maker_; }

 private:
  Maker maker_;
};

// What may explain a missing name.
struct NameHints {
  std::vector<std::string> similar_names = {};
  bool saw_end = false;   // a channel has the name, but this client has seen that one end
  bool was_lost = false;  // a kept object had it, and its memory went with an earlier daemon

  // The end of a message, such as `; did you mean "a" or "b"?`. Empty if there is nothing to say.
  [[nodiscard]] std::string text() const;
};

class NameNotFound : public NotFound {
 public:
  NameNotFound(const std::string& message, NameHints hints)
      : NotFound(message), hints_(std::make_shared<const NameHints>(std::move(hints))) {}
  [[nodiscard]] const NameHints& hints() const { return *hints_; }

 private:
  std::shared_ptr<const NameHints> hints_;  // copying an exception must not throw
};

// An error on its way across the socket.
struct Failure {
  std::string type = {};
  std::string message = {};
  int cuda_code = 0;
  Maker maker = Maker::unknown;
  NameHints hints = {};

  static Failure from(const std::exception& error);
  [[noreturn]] void rethrow() const;
};

// ---- Answers

struct Done {};

// It comes with the table's descriptor.
struct Welcome {
  std::uint64_t table = 0;
  std::uint64_t client = 0;
  Layout layout = {};
  bool wants_standby = false;  // in the client's domain
};

struct ObjectInfo {
  std::uint64_t id = 0;
  std::string name = {};
  Kind kind = Kind::unknown;
  std::string gpu = {};
};

struct EventDetails {
  std::uint32_t slot = 0;
  std::uint32_t holder = 0;
  std::uint64_t base = 0;
  bool timing = false;
};

struct BufferDetails {
  std::uint64_t bytes = 0;
};

struct ChannelDetails {
  std::uint64_t control_bytes = 0;
  RingShape shape = {};
  std::uint64_t ready = 0;
  std::uint64_t buffer = 0;
  bool is_early = false;  // the open of a queue waited for the name, so the first messages are kept for it
};

// Producers count as the recorders of the event `items`, and consumers as those of `room`.
struct QueueDetails {
  std::uint64_t items = 0;
  std::uint64_t room = 0;
  bool is_kept = false;  // while it has items
};

// It comes with the descriptor of an event's timestamps, a buffer's memory, a channel's ring or a queue's
// control memory. From then on, the request's id names the opening.
struct Opened {
  ObjectInfo object = {};
  std::variant<EventDetails, BufferDetails, ChannelDetails, QueueDetails> details = {};  // by the kind's noun
};

struct JoinedAsProducer {
  Opened ready = {};
  std::uint32_t early_openers = 0;
};

struct JoinedAsConsumer {
  Opened done = {};
  std::uint32_t index = 0;
  std::uint64_t others = 0;  // a bit for the index of each live consumer
};

struct SegmentAttached {
  std::uint32_t index = 0;
};

struct TokenIssued {
  std::uint64_t token = 0;
};

// From a GPU helper. For a buffer it comes with the memory, and has no handle.
struct Exported {
  IpcHandle handle = {};
};

// To a standby: keep the descriptor that comes with this, or with none, close the one of that name.
struct DescriptorUpdate {
  std::string name = {};
};

// To a standby: it now has every descriptor, and closes any from an earlier connection.
struct StandbyInSync {
  std::uint64_t table = 0;
};

// ---- Operations. Those with no `Answer` get a reply only if they have an id and fail. After `StandBy` and
// `OfferGpu`, the connection carries other messages.

struct Hello {
  using Answer = Welcome;
  std::string program = {};
  std::string domain = {};  // see proto/domain.hpp
};

// An event or a buffer.
struct Create {
  using Answer = Opened;
  std::optional<std::string> name = {};
  Kind kind = Kind::unknown;
  std::string gpu = {};
  std::uint64_t bytes = 0;
  bool recorder = false;
  bool keep = false;
  bool exist_ok = false;
  bool timing = false;
  // Nobody else may use the GPU, so an event has no handle, and a buffer's memory comes with the request.
  bool self_made = false;
  bool for_kept = false;  // the buffer is for a channel or a queue that may outlast its holders
};

struct CreateChannel {
  using Answer = Opened;
  std::optional<std::string> name = {};
  bool keep = false;
  RingShape shape = {};
  std::uint64_t table = 0;
  std::uint64_t ready = 0;   // the id of an event
  std::uint64_t buffer = 0;  // and of the slots' memory
  bool has_cursors = false;  // the client follows ring.hpp as it is now
};

// Each is 0 if it is not stated.
struct QueueLimits {
  std::uint64_t items = 0;
  std::uint64_t bytes = 0;
};

// If a queue has the name, this opens it.
struct CreateQueue {
  using Answer = Opened;
  std::optional<std::string> name = {};
  QueueLimits limits = {};
};

// Each is an opening of the client's. The last two are 0 for a segment that has no GPU memory.
struct AttachSegment {
  using Answer = SegmentAttached;
  std::uint64_t queue = 0;
  std::uint64_t host = 0;
  std::uint64_t gpu = 0;
  std::uint64_t filled = 0;
};

// The holder of a queue has begun to put or to get, and so is no newcomer any more.
struct TakeRole {
  std::uint64_t opening = 0;
  bool consumes = false;
};

// That process is about to be ended on purpose, and may yet open the queue before then.
struct ExpectEnd {
  using Answer = Done;
  std::uint64_t opening = 0;
  std::uint32_t pid = 0;
};

struct OpenByName {
  using Answer = Opened;
  std::string name = {};
  Kind kind = Kind::unknown;  // only its noun counts
  bool recorder = false;
  bool wait = false;     // answer only once the name exists
  bool suggest = false;  // if the name is missing, give similar ones. That searches them all
};

struct OpenById {
  using Answer = Opened;
  Kind kind = Kind::unknown;  // only its noun counts
  bool recorder = false;
  std::uint64_t table = 0;
  std::uint64_t object = 0;
  std::uint64_t token = 0;  // to use up, if any
};

struct ChannelId {
  std::uint64_t table = 0;
  std::uint64_t object = 0;
};

// Opens the channel's `ready` event.
struct JoinAsProducer {
  using Answer = JoinedAsProducer;
  ChannelId channel = {};
  bool has_cursors = false;
  bool recorder = false;
  Kind kind = Kind::unknown;  // its noun must be "event"
};

struct JoinAsConsumer {
  using Answer = JoinedAsConsumer;
  ChannelId channel = {};
  bool has_cursors = false;
  Create done = {};
};

struct Share {
  using Answer = TokenIssued;
  std::uint64_t opening = 0;
};

// The process that the token was for has ended. If it had not opened it, a queue takes that for a close or a
// death.
struct Revoke {
  std::uint64_t table = 0;
  std::uint64_t object = 0;
  std::uint64_t token = 0;
  bool died = false;
};

struct Remove {
  using Answer = Done;
  std::string name = {};
};

struct Close {
  std::uint64_t opening = 0;
  bool linger = false;  // give up the name now; a second close follows when GPU work has retired
};

// The client stopped waiting, so undo the request, and put back the token that it used.
struct Cancel {
  std::uint64_t request = 0;
  std::uint64_t token = 0;
};

// The client has broken the event itself.
struct ReportBroken {
  std::uint64_t opening = 0;
};

// What the client is to a channel, and what it waits for, in its user's words.
struct DescribeRole {
  ChannelId channel = {};
  std::string role = {};
  std::string awaited = {};
};

struct ReportEndSeen {
  ChannelId channel = {};
};

// This and the next need no hello, so whoever only inspects is no client. The snapshot is the descriptor.
struct TakeSnapshot {
  using Answer = Done;
};

struct BreakByName {
  using Answer = Done;
  std::string name = {};
  std::string program = {};
};

// From a GPU helper, which from then on takes the daemon's requests for that GPU.
struct OfferGpu {
  std::string gpu = {};
};

// From a standby, which from then on gets the daemon's descriptors.
struct StandBy {
  std::string domain = {};
  std::uint32_t format = 0;  // that of the journal which it can read
  std::uint64_t table = 0;   // if it has been in sync before
};

// Of a later release.
struct UnknownOperation {};

using Operation = std::variant<UnknownOperation, Hello, Create, CreateChannel, OpenByName, OpenById,
                               JoinAsProducer, JoinAsConsumer, Share, Remove, Close, Cancel, ReportBroken,
                               DescribeRole, ReportEndSeen, TakeSnapshot, BreakByName, OfferGpu, StandBy,
                               CreateQueue, AttachSegment, TakeRole, Revoke, ExpectEnd>;

// ---- Messages

struct Request {
  std::uint64_t id = 0;  // chosen by the sender
  Operation operation = {};
  std::uint32_t version = kVersion;  // the sender's
  std::uint32_t needs = 0;
  bool has_fd = false;  // a descriptor travels with the first byte

  // Null if it is another operation.
  template <class Wanted>
  [[nodiscard]] const Wanted* get_if() const {
    return std::get_if<Wanted>(&operation);
  }
};

struct Reply {
  std::uint64_t id = 0;  // a failure with none says why the sender is hanging up
  std::variant<Done, Failure, Welcome, Opened, JoinedAsProducer, JoinedAsConsumer, TokenIssued, Exported,
               DescriptorUpdate, StandbyInSync, SegmentAttached>
      answer = {};
  std::uint32_t needs = 0;
  bool has_fd = false;
};

// The JSON does not say which kind of answer a reply is. Whoever made the request knows, and calls `as`.
class ReceivedReply {
 public:
  // Throws `InvalidArgument` for anything but a well-formed reply.
  explicit ReceivedReply(std::string_view line);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] std::uint32_t needs() const { return needs_; }
  [[nodiscard]] bool has_fd() const { return has_fd_; }
  [[nodiscard]] bool failed() const { return failed_; }

  template <class Answer>
  [[nodiscard]] Answer as() const;

  void throw_if_failed() const;

 private:
  struct Fields;

  std::shared_ptr<const Fields> fields_;
  std::uint64_t id_ = 0;
  std::uint32_t needs_ = 0;
  bool has_fd_ = false;
  bool failed_ = false;
};

std::string encode(const Request& request);
std::string encode(const Reply& reply);

// Throws `InvalidArgument` for anything but a well-formed request.
Request decode_request(std::string_view line);

inline Reply failure(std::uint64_t id, const std::exception& error) { return {id, Failure::from(error)}; }

}  // namespace cuev::proto
