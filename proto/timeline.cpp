#include "proto/timeline.hpp"

#include "proto/codec.hpp"

namespace cuev::proto {
namespace {

template <class Visit>
void each_field(TimelineLine& line, Visit visit) {
  visit("type", line.type);
  visit("version", line.version);
  visit("pid", line.pid);
  visit("name", line.name);
  visit("table", line.table);
  visit("object", line.object);
  visit("span", line.span);
  visit("ns", line.ns);
  visit("ticket", line.ticket);
  visit("thread", line.thread);
  visit("action", line.action);
  visit("ok", line.ok);
}

}  // namespace

std::string encode(TimelineLine line) {
  auto object = codec::json::object();
  each_field(line, codec::writing_to(object));
  return codec::line_of(object);
}

std::optional<TimelineLine> decode_timeline_line(std::string_view text) {
  const auto object = codec::json::parse(text, nullptr, false);
  if (!object.is_object()) return std::nullopt;
  try {
    TimelineLine line;
    each_field(line, codec::reading_from(object));
    return line;
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace cuev::proto
