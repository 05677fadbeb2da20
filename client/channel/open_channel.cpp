#include "client/channel/open_channel.hpp"

#include "client/buffer/open_buffer.hpp"

namespace cuev::detail {

std::shared_ptr<OpenChannel> OpenChannel::make(const OpenResult& opened,
                                               std::shared_ptr<const SharedBuffer> buffer) {
  std::shared_ptr<const ChannelCore> channel;
  try {
    if (!buffer) {
      const proto::OpenById request{.kind = proto::Kind::buffer,
                                    .table = opened.connection.session->table_id(),
                                    .object = opened.details<proto::ChannelDetails>().buffer};
      buffer = std::make_shared<SharedBuffer>(SharedBuffer(
          OpenBuffer::make({opened.connection,
                            opened.connection.session->call(request, opened.connection.endpoint->timeout)})));
    }
    channel = std::make_shared<ChannelCore>(opened, buffer);
  } catch (...) {
    opened.connection.session->send_close(opened.response.id, false);
    throw;
  }
  const std::shared_ptr<const void> name(nullptr, [channel](const void* /*none*/) { channel->leave(); });
  return std::make_shared<OpenChannel>(opened, ChannelUse{channel, name, std::move(buffer)});
}

OpenChannel::OpenChannel(const OpenResult& opened, ChannelUse use)
    : OpenObject(opened),
      shape_(opened.details<proto::ChannelDetails>().shape),
      ready_(use.channel->open_ready()),
      use_(std::move(use)) {}

ChannelUse OpenChannel::use() const {
  const std::lock_guard lock(mutex_);
  require_open();
  return use_;
}

void OpenChannel::close() noexcept {
  if (!mark_closed()) return;
  ready_->close();
  const std::lock_guard lock(mutex_);
  use_ = {};
}

}  // namespace cuev::detail
