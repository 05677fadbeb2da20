#include "proto/messages.hpp"

#include <algorithm>
#include <array>
#include <cuev/errors.hpp>
#include <limits>
#include <nlohmann/json.hpp>

#include "support/text.hpp"

namespace cuev::proto {
namespace {

using nlohmann::json;
using support::concat;

// Plain constants, because a client's thread may still send while exit destroys static objects.
template <class Enum>
constexpr auto names_of() {
  if constexpr (std::is_same_v<Enum, Op>) {
    return std::array{"unknown", "hello", "create", "open", "close", "share", "remove", "broken"};
  } else {
    return std::array{"unknown", "ipc", "counter", "buffer", "channel"};
  }
}

template <class Message, class Visit>
void each_channel_field(Message& message, Visit visit) {
  visit("slots", message.shape.slots);
  visit("slot_bytes", message.shape.slot_bytes);
  visit("metadata_bytes", message.shape.metadata_bytes);
  visit("ready", message.ready);
  visit("buffer", message.buffer);
}

template <class Visit>
void each_field(Request& message, Visit visit) {
  visit("id", message.id);
  visit("needs", message.needs);
  visit("op", message.op);
  visit("program", message.program);
  visit("name", message.name);
  visit("kind", message.kind);
  visit("gpu", message.gpu);
  visit("bytes", message.bytes);
  visit("recorder", message.recorder);
  visit("keep", message.keep);
  visit("exist_ok", message.exist_ok);
  visit("wait", message.wait);
  visit("table", message.table);
  visit("object", message.object);
  visit("token", message.token);
  each_channel_field(message, visit);
  visit("channel", message.channel);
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
  visit("has_fd", message.has_fd);
  visit("table", message.table);
  visit("client", message.client);
  visit("events", message.events);
  visit("seats", message.seats);
  visit("clients", message.clients);
  visit("object", message.object);
  visit("name", message.name);
  visit("kind", message.kind);
  visit("gpu", message.gpu);
  visit("bytes", message.bytes);
  visit("slot", message.slot);
  visit("seat", message.seat);
  visit("base", message.base);
  each_channel_field(message, visit);
  visit("place", message.place);
  visit("token", message.token);
}

template <class Value>
void write(json& object, const char* key, const Value& value) {
  if (value == Value{}) return;
  if constexpr (std::is_enum_v<Value>) {
    object[key] = names_of<Value>().at(static_cast<std::size_t>(value));
  } else {
    object[key] = value;
  }
}

void write(json& object, const char* key, const std::optional<std::string>& value) {
  if (value) object[key] = *value;
}

template <class Value>
void read(const json& field, const char* key, Value& value) {
  if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
    constexpr auto most = static_cast<std::uint64_t>(std::numeric_limits<Value>::max());
    if (!field.is_number_unsigned() || field.get<std::uint64_t>() > most) {
      throw InvalidArgument(concat("the message's \"", key, "\" is not a whole number in range"));
    }
  }
  if constexpr (std::is_enum_v<Value>) {
    constexpr auto names = names_of<Value>();
    const auto found = std::find(names.begin(), names.end(), field.get<std::string>());
    value = found != names.end() ? static_cast<Value>(found - names.begin()) : Value::unknown;
  } else {
    field.get_to(value);
  }
}

void read(const json& field, const char* /*key*/, std::optional<std::string>& value) {
  value = field.get<std::string>();
}

template <class Message>
std::string encode_message(Message message) {
  json object{{"v", kVersion}};
  each_field(message, [&](const char* key, const auto& value) { write(object, key, value); });
  return object.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';
}

template <class Message>
Message decode_message(std::string_view line) {
  const json object = json::parse(line, nullptr, false);
  if (!object.is_object() || !object.contains("v")) {
    throw InvalidArgument("the message is not a JSON object with a version, \"v\"");
  }
  Message message;
  each_field(message, [&](const char* key, auto& value) {
    try {
      if (const auto field = object.find(key); field != object.end()) read(*field, key, value);
    } catch (const json::exception&) {
      throw InvalidArgument(concat("the message's \"", key, "\" has the wrong type"));
    }
  });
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
  throw InvalidArgument(concat("the ", sender, " needs version ", needs, " of cuev's protocol, and the ",
                               reader, " has ", kVersion, "; upgrade the ", reader,
                               " and restart it, or give each release its own CUEV_SOCKET"));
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
  return reply;
}

void throw_if_failed(const Reply& reply) {
  if (reply.error.empty()) return;
  each_error_type([&]<class Type>(const char* name, std::type_identity<Type>) {
    if (reply.error == name) throw Type(reply.message);
  });
  if (reply.error == "cuda") throw CudaError(reply.message, reply.cuda_code);
  throw Error(reply.message);
}

void check_name(std::string_view name) {
  constexpr std::size_t longest = 200;
  if (!name.empty() && name.size() <= longest && support::is_plain_text(name)) return;
  throw InvalidArgument(concat(support::quote(name.substr(0, longest)), name.size() > longest ? "..." : "",
                               " is not a valid name; use 1 to ", longest,
                               " bytes of UTF-8 with no control characters"));
}

}  // namespace cuev::proto
