#pragma once

#include <memory>
#include <mutex>

#include "client/channel/channel_core.hpp"
#include "client/channel/owned_event.hpp"
#include "client/connection/open_object.hpp"
#include "client/event/open_event.hpp"

namespace cuev::detail {

// What a `Channel` points to.
class OpenChannel : public OpenObject {
 public:
  // Opens the buffer, unless this process has it already.
  static std::shared_ptr<OpenChannel> make(const OpenResult& opened,
                                           std::shared_ptr<const SharedBuffer> buffer = {});
  OpenChannel(const OpenResult& opened, ChannelUse use);

  [[nodiscard]] const proto::RingShape& shape() const { return shape_; }
  [[nodiscard]] OpenEvent& ready() const { return *ready_; }
  [[nodiscard]] ChannelUse use() const;

  // For `keep` or a token, after which messages may be received though every process has closed it.
  void note_it_may_outlast_us() const { ++use().channel->ring().header().openings; }

  void close() noexcept;
  void close_inherited() noexcept { mark_closed(); }

 private:
  proto::RingShape shape_;
  OwnedEvent ready_;
  mutable std::mutex mutex_;
  ChannelUse use_;
};

}  // namespace cuev::detail
