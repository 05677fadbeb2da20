#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

namespace {

bool is_on_gpu(const Channel& channel) { return channel.buffer()->device().has_value(); }

// With no time to wait, the `try_` call still gives the daemon its moment to answer.
template <class Value>
Value or_timeout(std::optional<Value> value, const char* message) {
  if (!value) throw TimeoutError(message);
  return std::move(*value);
}

}  // namespace

cuev_status cuev_channel_create(cuev_client client, const char* name, size_t slot_bytes, int device,
                                const cuev_channel_options* options, cuev_channel* channel) {
  return open_handle(channel, [&] {
    const cuev_channel_options given = read_options(options);
    const Flags flags(given.flags, CUEV_KEEP | CUEV_IPC | CUEV_NEWEST_ONLY);
    ChannelOptions wanted{.kind = flags.kind(),
                          .mode = flags.has(CUEV_NEWEST_ONLY) ? ChannelMode::latest : ChannelMode::queue,
                          .keep = flags.has(CUEV_KEEP)};
    if (given.slots != 0) wanted.slots = given.slots;
    if (given.metadata_bytes != 0) wanted.metadata_bytes = given.metadata_bytes;
    return on_device(device, [&](const auto& where) {
      return object_of(client).create_channel(name_or_none(name), slot_bytes, where, wanted);
    });
  });
}

cuev_status cuev_channel_open(cuev_client client, const char* name, int64_t timeout,
                              const cuev_options* options, cuev_channel* channel) {
  const auto open = [&](const auto&... key) { return object_of(client).open_channel(key...); };
  return open_handle(channel, [&] { return by_name_or_token(name, timeout, options, open); });
}

cuev_status cuev_channel_pin(cuev_channel channel) {
  return status_of([&] { object_of(channel).buffer()->pin(); });
}

cuev_status cuev_channel_name(cuev_channel channel, const char** name) { return give_name(channel, name); }

cuev_status cuev_channel_share(cuev_channel channel, char* token, size_t capacity) {
  return give_token(channel, token, capacity);
}

cuev_status cuev_channel_close(cuev_channel channel) { return close_handle(channel); }

cuev_status cuev_channel_producer(cuev_channel channel, cuev_producer* producer) {
  return open_handle(producer, [&] {
    return Located<Producer>{object_of(channel).producer(), is_on_gpu(object_of(channel))};
  });
}

cuev_status cuev_producer_acquire(cuev_producer producer, cuev_stream stream, int64_t timeout,
                                  cuev_slot* slot) {
  return open_handle(slot, [&] {
    const auto& end = object_of(producer);
    const StreamOrHost filler = stream_or_thread(stream);
    return Located<Slot>{timeout > 0 ? end.acquire(filler, timeout_of(timeout))
                                     : or_timeout(end.try_acquire(filler), "no slot is free yet"),
                         end.on_gpu};
  });
}

cuev_status cuev_producer_wait_for_consumers(cuev_producer producer, size_t count, int64_t timeout) {
  return status_of([&] { object_of(producer).wait_for_consumers(count, timeout_of(timeout)); });
}

cuev_status cuev_producer_wait_for_delivery(cuev_producer producer, int64_t timeout) {
  return status_of([&] { object_of(producer).wait_for_delivery(timeout_of(timeout)); });
}

cuev_status cuev_producer_close(cuev_producer producer) { return close_handle(producer); }

cuev_status cuev_producer_abandon(cuev_producer producer, const char* cause) {
  return abandon_handle(producer, cause);
}

cuev_status cuev_slot_data(cuev_slot slot, void** data, size_t* bytes, int* on_gpu) {
  return status_of([&] { give_memory(object_of(slot), object_of(slot).on_gpu, data, bytes, on_gpu); });
}

cuev_status cuev_slot_publish(cuev_slot slot, cuev_stream stream, size_t bytes, const void* metadata,
                              size_t metadata_bytes) {
  return status_of([&] {
    if (metadata == nullptr && metadata_bytes != 0) throw_null("the metadata");
    object_of(slot).publish(stream_or_thread(stream), bytes,
                            {static_cast<const std::byte*>(metadata), metadata_bytes});
    take(slot);
  });
}

cuev_status cuev_slot_close(cuev_slot slot) {
  return slot == nullptr ? CUEV_OK : status_of([&] { take(slot)->discard(); });
}

cuev_status cuev_channel_consumer(cuev_channel channel, cuev_consumer* consumer) {
  return open_handle(consumer, [&] {
    return Located<Consumer>{object_of(channel).consumer(), is_on_gpu(object_of(channel))};
  });
}

cuev_status cuev_consumer_receive(cuev_consumer consumer, cuev_stream stream, int64_t timeout,
                                  cuev_message* message) {
  return open_handle(message, [&] {
    const auto& end = object_of(consumer);
    const StreamOrHost reader = stream_or_thread(stream);
    return Located<Message>{timeout > 0 ? end.receive(reader, timeout_of(timeout))
                                        : or_timeout(end.try_receive(reader), "there is no message yet"),
                            end.on_gpu};
  });
}

cuev_status cuev_consumer_synchronize(cuev_consumer consumer, uint64_t ticket, int64_t timeout) {
  return status_of([&] {
    if (ticket == CUEV_LATEST)
      throw InvalidArgument("this call needs a message's ticket, and not CUEV_LATEST");
    object_of(consumer).synchronize(Ticket{ticket}, timeout_of(timeout));
  });
}

cuev_status cuev_consumer_close(cuev_consumer consumer) { return close_handle(consumer); }

cuev_status cuev_message_data(cuev_message message, cuev_bytes* data) {
  return give(data, [&] {
    const auto& held = object_of(message);
    return cuev_bytes{held.data(), held.size(), held.on_gpu ? 1 : 0};
  });
}

cuev_status cuev_message_metadata(cuev_message message, cuev_bytes* metadata) {
  return give(metadata, [&] {
    const auto bytes = object_of(message).metadata();
    return cuev_bytes{bytes.data(), bytes.size(), 0};
  });
}

cuev_status cuev_message_ticket(cuev_message message, uint64_t* ticket) {
  return give(ticket, [&] { return object_of(message).ticket().value(); });
}

cuev_status cuev_message_release(cuev_message message, cuev_stream stream) {
  return status_of([&] {
    object_of(message).release(stream_or_thread(stream));
    take(message);
  });
}

cuev_status cuev_message_close(cuev_message message) { return close_handle(message); }
