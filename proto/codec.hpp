// Structs to and from JSON objects, a field at a time. A field at its default is left out.
#pragma once

#include <algorithm>
#include <array>
#include <cuev/errors.hpp>
#include <limits>
#include <nlohmann/json.hpp>

#include "proto/messages.hpp"
#include "support/format.hpp"

namespace cuev::proto::codec {

using nlohmann::json;

// Plain constants, because a client's thread may still send while exit destroys static objects.
constexpr auto names_of(Maker /*type*/) { return std::array{"unknown", "helper", "client"}; }
constexpr auto names_of(Kind /*type*/) { return kKindNames; }

template <class Value>
concept Named = requires(Value value) { names_of(value); };

template <class Value>
void write(json& object, const char* key, const Value& value) {
  if (value == Value{}) return;
  if constexpr (Named<Value>) {
    object[key] = names_of(value).at(static_cast<std::size_t>(value));
  } else {
    object[key] = value;
  }
}

inline void write(json& object, const char* key, const std::optional<std::string>& value) {
  if (value) object[key] = *value;
}

template <class Value>
void read(const json& field, const char* key, Value& value) {
  if constexpr (std::is_integral_v<Value> && !std::is_same_v<Value, bool>) {
    constexpr auto most = static_cast<std::uint64_t>(std::numeric_limits<Value>::max());
    if (!field.is_number_unsigned() || field.get<std::uint64_t>() > most) {
      throw InvalidArgument(support::format("the message's \"{}\" is not a whole number in range", key));
    }
  }
  if constexpr (Named<Value>) {
    constexpr auto names = names_of(Value{});
    const auto found = std::find(names.begin(), names.end(), field.get<std::string>());
    value = found != names.end() ? static_cast<Value>(found - names.begin()) : Value::unknown;
  } else {
    field.get_to(value);
  }
}

inline void read(const json& field, const char* /*key*/, std::optional<std::string>& value) {
  value = field.get<std::string>();
}

// Visitors of fields.
inline auto writing_to(json& object) {
  return [&object](const char* key, const auto& value) { write(object, key, value); };
}

inline auto reading_from(const json& object) {
  return [&object](const char* key, auto& value) {
    try {
      if (const auto field = object.find(key); field != object.end()) read(*field, key, value);
    } catch (const json::exception&) {
      throw InvalidArgument(support::format("the message's \"{}\" has the wrong type", key));
    }
  };
}

inline std::string line_of(const json& object) {
  return object.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';
}

}  // namespace cuev::proto::codec
