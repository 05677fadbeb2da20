#include "tools/demo/route.hpp"

#include <cstring>

#include "driver/gpus.hpp"
#include "support/text.hpp"

namespace cuev::demo {
namespace {

std::string name(const Settings& settings, int producer, const char* part) {
  return support::concat(settings.prefix, producer, '/', part);
}

SharedEvent create_event(const Client& client, const Settings& settings, const std::string& name) {
  const bool ipc = settings.gpu && settings.kind == EventKind::ipc;
  return ipc ? client.create_event(name, *settings.gpu) : client.create_counter(name);
}

}  // namespace

Route Route::create(const Client& client, const Settings& settings, int producer) {
  const std::string slots = name(settings, producer, "slots");
  return {create_event(client, settings, name(settings, producer, "ready")),
          create_event(client, settings, name(settings, producer, "free")),
          settings.gpu ? client.create_buffer(slots, kSlots * kPieceBytes, *settings.gpu)
                       : client.create_buffer(slots, kSlots * kPieceBytes, host),
          client.create_buffer(name(settings, producer, "labels"), kSlots * sizeof(Label), host)};
}

// Opening `ready` as a recorder makes the producer's death known even before its first record.
Route Route::open_as_producer(const Client& client, const Settings& settings, int producer) {
  return {client.open_event(name(settings, producer, "ready"), {.recorder = true}),
          client.open_event(name(settings, producer, "free")),
          client.open_buffer(name(settings, producer, "slots")),
          client.open_buffer(name(settings, producer, "labels"))};
}

Mover::Mover(const Client& client, const Settings& settings)
    : staging_(client.create_buffer(std::nullopt, kSlots * kPieceBytes, host)) {
  if (!settings.gpu) return;
  stream_.emplace(driver::find_gpu(settings.gpu->uuid()));
  staging_.pin();
}

void Mover::upload(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (stream_) return stream_->upload(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void Mover::download(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (stream_) return stream_->download(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void Mover::record(const SharedEvent& event) const {
  if (stream_) {
    event.record(stream_->get());
  } else {
    event.record(host);
  }
}

void Mover::block(const SharedEvent& event, Ticket ticket) const {
  if (stream_) return event.block(stream_->get(), ticket);
  event.synchronize(ticket);
}

}  // namespace cuev::demo
