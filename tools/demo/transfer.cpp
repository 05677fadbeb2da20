#include "tools/demo/transfer.hpp"

#include <cstring>

#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::demo {
namespace {

std::string channel_name(const Settings& settings, int producer) {
  return support::format("{}{}", settings.prefix, producer);
}

}  // namespace

Channel create_channel_for(const Client& client, const Settings& settings, int producer) {
  const ChannelOptions options{.slots = kSlots, .metadata_bytes = sizeof(PieceHeader), .kind = settings.kind};
  return settings.gpu
             ? client.create_channel(channel_name(settings, producer), kPieceBytes, *settings.gpu, options)
             : client.create_channel(channel_name(settings, producer), kPieceBytes, host, options);
}

Channel open_channel_for(const Client& client, const Settings& settings, int producer) {
  return client.open_channel(channel_name(settings, producer));
}

Copier::Copier(const Client& client, const Settings& settings)
    : staging_(client.create_buffer(std::nullopt, kSlots * kPieceBytes, host)) {
  if (!settings.gpu) return;
  stream_.emplace(driver::find_gpu(settings.gpu->uuid()));
  staging_.pin();
}

void Copier::upload(void* to, const void* from, std::size_t bytes) const {
  if (stream_) return stream_->upload(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void Copier::download(void* to, const void* from, std::size_t bytes) const {
  if (stream_) return stream_->download(to, from, bytes);
  std::memcpy(to, from, bytes);
}

void Copier::finish() const {
  if (!stream_) return;
  finished_.record(stream_->get());
  finished_.synchronize();
}

}  // namespace cuev::demo
