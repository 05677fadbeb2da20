#include "proto/messages.hpp"

#include <fmt/format.h>

#include "proto/codec.hpp"
#include "support/text.hpp"

namespace cuev::proto {
namespace {

using nlohmann::json;

template <class Message, class Visit>
void each_channel_field(Message& message, Visit visit) {
  visit("slots", message.shape.slots);
  visit("slot_bytes", message.shape.slot_bytes);
  visit("metadata_bytes", message.shape.metadata_bytes);
  visit("latest", message.shape.latest);
  visit("ready", message.ready);
  visit("buffer", message.buffer);
}

template <class Visit>
void each_field(Request& message, Visit visit) {
  visit("v", message.version);
  visit("id", message.id);
  visit("needs", message.needs);
  visit("op", message.op);
  visit("program", message.program);
  visit("domain", message.domain);
  visit("format", message.format);
  visit("name", message.name);
  visit("kind", message.kind);
  visit("gpu", message.gpu);
  visit("bytes", message.bytes);
  visit("recorder", message.recorder);
  visit("keep", message.keep);
  visit("exist_ok", message.exist_ok);
  visit("timing", message.timing);
  visit("self_made", message.self_made);
  visit("has_fd", message.has_fd);
  visit("wait", message.wait);
  visit("suggest", message.suggest);
  visit("table", message.table);
  visit("object", message.object);
  visit("token", message.token);
  each_channel_field(message, visit);
  visit("channel", message.channel);
  visit("has_cursors", message.has_cursors);
  visit("role", message.role);
  visit("awaited", message.awaited);
  visit("hold", message.hold);
  visit("linger", message.linger);
  visit("cancel", message.cancel);
}

template <class Visit>
void each_field(Reply& message, Visit visit) {
  visit("id", message.id);
  visit("needs", message.needs);
  visit("error", message.error);
  visit("message", message.message);
  visit("cuda_code", message.cuda_code);
  visit("maker", message.maker);
  visit("has_fd", message.has_fd);
  visit("table", message.table);
  visit("client", message.client);
  visit("events", message.events);
  visit("seats", message.holders);
  visit("clients", message.clients);
  visit("has_gates", message.has_gates);
  visit("wants_standby", message.wants_standby);
  visit("object", message.object);
  visit("name", message.name);
  visit("kind", message.kind);
  visit("gpu", message.gpu);
  visit("bytes", message.bytes);
  visit("slot", message.slot);
  visit("seat", message.holder);
  visit("base", message.base);
  visit("timing", message.timing);
  each_channel_field(message, visit);
  visit("is_early", message.is_early);
  visit("expected", message.expected);
  visit("place", message.consumer);
  visit("others", message.others);
  visit("token", message.token);
  visit("handle", message.handle.bytes);
}

template <class Message>
std::string encode_message(Message message) {
  json object{{"v", kVersion}};
  each_field(message, codec::writing_to(object));
  return codec::line_of(object);
}

template <class Message>
Message decode_message(std::string_view line) {
  const json object = json::parse(line, nullptr, false);
  if (!object.is_object() || !object.contains("v")) {
    throw InvalidArgument("the message is not a JSON object with a version, \"v\"");
  }
  Message message;
  each_field(message, codec::reading_from(object));
  return message;
}

template <class Visit>
void each_error_type(Visit visit) {
  visit("timeout", std::type_identity<TimeoutError>{});
  visit("closed", std::type_identity<Closed>{});
  visit("not_found", std::type_identity<NotFound>{});
  visit("already_exists", std::type_identity<AlreadyExists>{});
  visit("limit_exceeded", std::type_identity<LimitExceeded>{});
  visit("invalid_argument", std::type_identity<InvalidArgument>{});
}

}  // namespace

std::string encode(const Request& request) { return encode_message(request); }
std::string encode(const Reply& reply) { return encode_message(reply); }
Request decode_request(std::string_view line) { return decode_message<Request>(line); }
Reply decode_reply(std::string_view line) { return decode_message<Reply>(line); }

void check_version(std::uint32_t needs, const char* sender, const char* reader) {
  if (needs <= kVersion) return;
  throw InvalidArgument(
      fmt::format("the {} needs version {} of cuev's protocol, and the {} has {}; upgrade the {} and restart "
                  "it, or give each release its own CUEV_SOCKET",
                  sender, needs, reader, kVersion, reader));
}

Reply failure(std::uint64_t id, const std::exception& error) {
  Reply reply{.id = id, .error = "error", .message = error.what()};
  each_error_type([&]<class Type>(const char* name, std::type_identity<Type>) {
    if (dynamic_cast<const Type*>(&error) != nullptr) reply.error = name;
  });
  if (const auto* cuda = dynamic_cast<const CudaError*>(&error)) {
    reply.error = "cuda";
    reply.cuda_code = cuda->code();
  }
  if (const auto* referral = dynamic_cast<const Referral*>(&error)) reply.maker = referral->maker();
  return reply;
}

void throw_if_failed(const Reply& reply) {
  if (reply.error.empty()) return;
  if (reply.maker != Maker::unknown) throw Referral(reply.message, reply.maker);
  each_error_type([&]<class Type>(const char* name, std::type_identity<Type>) {
    if (reply.error == name) throw Type(reply.message);
  });
  if (reply.error == "cuda") throw CudaError(reply.message, reply.cuda_code);
  throw Error(reply.message);
}

void check_name(std::string_view name) {
  constexpr std::size_t longest = 200;
  if (!name.empty() && name.size() <= longest && support::is_plain_text(name)) return;
  throw InvalidArgument(
      fmt::format("{}{} is not a valid name; use 1 to {} bytes of UTF-8 with no control characters",
                  support::quote(name.substr(0, longest)), name.size() > longest ? "..." : "", longest));
}

}  // namespace cuev::proto
