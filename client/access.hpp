#pragma once

#include <cuev/client.hpp>

namespace cuev::detail {

// How <cuev/binding.hpp> reaches into the public classes.
struct Access {
  static Channel open_channel_at_once(const Client& client, std::string_view name);

  static const Endpoint& endpoint(const Client& client) { return *client.endpoint_; }
  static const auto& handle(const Queue& queue) { return queue.handle_; }
  static const auto& handle(const SharedBuffer& buffer) { return buffer.handle_; }
  static ProducerState& state(const Producer& producer) { return producer.state(); }
  static ConsumerState& state(const Consumer& consumer) { return consumer.state(); }
  static ProducerState& state(const Slot& slot) { return slot.producer(); }
  static ConsumerState& state(const Message& message) { return message.consumer(); }
  static void put_back(QueueItem& item);
  static void forget(Message& message) { message.consumer_.reset(); }
};

}  // namespace cuev::detail
