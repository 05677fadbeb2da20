#include "proto/snapshot.hpp"

#include <sys/stat.h>

#include <cstring>

#include "proto/codec.hpp"
#include "support/system_error.hpp"

namespace cuev::proto {
namespace {

using codec::json;

template <class Visit>
void each_field(Snapshot::Daemon& row, Visit visit) {
  visit("version", row.version);
  visit("pid", row.pid);
  visit("asker_pid", row.asker_pid);
  visit("uptime_ms", row.uptime_ms);
}

template <class Visit>
void each_field(Snapshot::Usage& row, Visit visit) {
  visit("what", row.what);
  visit("used", row.used);
  visit("limit", row.limit);
}

template <class Visit>
void each_field(Snapshot::Gpu& row, Visit visit) {
  visit("uuid", row.uuid);
  visit("ipc_events", row.ipc_events);
  visit("ipc_limit", row.ipc_limit);
  visit("buffer_bytes", row.buffer_bytes);
  visit("busy_ms", row.busy_ms);
}

template <class Visit>
void each_field(Snapshot::Client& row, Visit visit) {
  visit("id", row.id);
  visit("pid", row.pid);
  visit("program", row.program);
}

template <class Visit>
void each_field(Snapshot::Object& row, Visit visit) {
  visit("id", row.id);
  visit("name", row.name);
  visit("kind", row.kind);
  visit("gpu", row.gpu);
  visit("named", row.named);
  visit("keep", row.keep);
  visit("bytes", row.bytes);
  visit("slots", row.slots);
  visit("latest", row.latest);
  visit("channel", row.channel);
  visit("is_part", row.is_part);
  visit("is_ready", row.is_ready);
  visit("queue", row.queue);
  visit("is_items", row.is_items);
  visit("gpu_bytes", row.gpu_bytes);
  visit("timing", row.timing);
  visit("issued", row.issued);
  visit("completed", row.completed);
  visit("health", row.health);
  visit("mishap", row.reason);
}

template <class Visit>
void each_field(Snapshot::Opening& row, Visit visit) {
  visit("object", row.object);
  visit("client", row.client);
  visit("recorder", row.recorder);
  visit("inside_record", row.inside_record);
  visit("last_ticket", row.last_ticket);
  visit("waiting_for", row.waiting_for);
  visit("subject", row.subject);
  visit("in_loop", row.in_loop);
  visit("waiting_ms", row.waiting_ms);
  visit("blocked_on", row.blocked_on);
  visit("blocked_ms", row.blocked_ms);
  visit("role", row.role);
  visit("awaited", row.awaited);
}

template <class Visit>
void each_field(Snapshot::PendingOpen& row, Visit visit) {
  visit("client", row.client);
  visit("name", row.name);
  visit("kind", row.kind);
  visit("waiting_ms", row.waiting_ms);
}

template <class Visit>
void each_list(Snapshot& snapshot, Visit visit) {
  visit("usage", snapshot.usage);
  visit("gpu", snapshot.gpus);
  visit("client", snapshot.clients);
  visit("object", snapshot.objects);
  visit("hold", snapshot.openings);
  visit("open", snapshot.pending_opens);
}

template <class Row>
std::string line_of(const char* type, Row& row) {
  json object{{"row", type}};
  each_field(row, codec::writing_to(object));
  return codec::line_of(object);
}

void read_line(std::string_view line, Snapshot& snapshot) {
  const json object = json::parse(line, nullptr, false);
  if (!object.is_object()) throw InvalidArgument("the daemon's snapshot is not made of JSON objects");
  const auto read = codec::reading_from(object);
  std::string type;
  read("row", type);
  if (type == "daemon") each_field(snapshot.daemon, read);
  each_list(snapshot, [&](const char* wanted, auto& list) {
    if (type == wanted) each_field(list.emplace_back(), read);
  });
}

}  // namespace

support::UniqueFd write_snapshot(Snapshot snapshot) {
  std::string text = line_of("daemon", snapshot.daemon);
  each_list(snapshot, [&](const char* type, auto& list) {
    for (auto& row : list) text += line_of(type, row);
  });
  auto fd = support::create_sealed_memory("cuev-snapshot", text.size());
  std::memcpy(support::map_shared(fd.get(), 0, text.size()).get_address(), text.data(), text.size());
  return fd;
}

Snapshot read_snapshot(int fd) {
  struct stat file {};
  if (::fstat(fd, &file) != 0) support::throw_errno("read the daemon's snapshot");
  const auto mapping = support::map_shared(fd, 0, static_cast<std::size_t>(file.st_size));
  Snapshot snapshot;
  for (std::string_view text(static_cast<const char*>(mapping.get_address()), mapping.get_size());
       !text.empty();) {
    const std::string_view line = text.substr(0, text.find('\n'));
    read_line(line, snapshot);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return snapshot;
}

}  // namespace cuev::proto
