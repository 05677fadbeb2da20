#include <vector>

#include "client/c/arguments.hpp"
#include "support/format.hpp"

using namespace cuev;
using namespace cuev::detail::c;

cuev_status cuev_queue_create(cuev_client client, const char* name, const cuev_queue_options* options,
                              cuev_queue* queue) {
  return open_handle(queue, [&] {
    const cuev_queue_options given = read_options(options);
    const QueueOptions wanted{given.max_items, given.max_bytes, Flags(given.flags, CUEV_IPC).kind()};
    return object_of(client).create_queue(name_or_none(name), wanted);
  });
}

cuev_status cuev_queue_open(cuev_client client, const char* name, int64_t timeout,
                            const cuev_options* options, cuev_queue* queue) {
  const auto open = [&](const auto&... key) { return object_of(client).open_queue(key...); };
  return open_handle(queue, [&] { return by_name_or_token(name, timeout, options, open); });
}

cuev_status cuev_queue_put(cuev_queue queue, const cuev_bytes* parts, size_t count, cuev_stream stream,
                           int64_t timeout) {
  return status_of([&] {
    if (count != 0) required(parts, "the list of parts");
    if (count > INT32_MAX) throw InvalidArgument(support::format("an item cannot have {} parts", count));
    std::vector<QueuePart> converted;
    converted.reserve(count);
    bool on_gpu = false;
    for (const cuev_bytes& part : std::span(parts, count)) {
      if (part.data == nullptr && part.size != 0) throw_null("a part's data");
      converted.push_back({part.data, part.size, part.on_gpu != 0});
      on_gpu = on_gpu || part.on_gpu != 0;
    }
    object_of(queue).put(converted, stream_for(on_gpu, stream), timeout_of(timeout));
  });
}

cuev_status cuev_queue_get(cuev_queue queue, int64_t timeout, cuev_item* item) {
  return open_handle(item, [&] { return object_of(queue).get(timeout_of(timeout)); });
}

cuev_status cuev_queue_next(cuev_queue queue, int64_t timeout, cuev_item* item) {
  return open_handle(item, [&] {
    auto next = object_of(queue).next(timeout_of(timeout));
    if (!next) throw EndOfStream("the queue is empty, and every producer has finished");
    return std::move(*next);
  });
}

cuev_status cuev_queue_finish(cuev_queue queue) {
  return status_of([&] { object_of(queue).finish(); });
}

cuev_status cuev_queue_flush(cuev_queue queue, int64_t timeout) {
  return status_of([&] { object_of(queue).flush(timeout_of(timeout)); });
}

cuev_status cuev_queue_size(cuev_queue queue, size_t* items) {
  return give(items, [&] { return object_of(queue).size(); });
}

cuev_status cuev_queue_name(cuev_queue queue, const char** name) { return give_name(queue, name); }

cuev_status cuev_queue_share(cuev_queue queue, char* token, size_t capacity) {
  return give_token(queue, token, capacity);
}

cuev_status cuev_queue_close(cuev_queue queue) { return close_handle(queue); }

cuev_status cuev_queue_abandon(cuev_queue queue, const char* cause) { return abandon_handle(queue, cause); }

cuev_status cuev_item_parts(cuev_item item, size_t* count) {
  return give(count, [&] { return object_of(item).parts(); });
}

cuev_status cuev_item_part(cuev_item item, size_t index, cuev_bytes* part) {
  return give(part, [&] {
    const QueuePart found = object_of(item).part(index);
    return cuev_bytes{found.data, found.size, found.on_gpu ? 1 : 0};
  });
}

cuev_status cuev_item_copy(cuev_item item, size_t index, void* target, size_t capacity, int on_gpu,
                           cuev_stream stream) {
  return status_of([&] {
    QueueItem& held = object_of(item);
    const QueuePart part = held.part(index);
    if (part.size == 0) return;
    if (target == nullptr) throw_null("the target");
    if (capacity < part.size)
      throw InvalidArgument(
          support::format("the part has {} bytes, but its target only {}", part.size, capacity));
    const QueueTarget wanted{index, target, on_gpu != 0};
    held.copy({&wanted, 1}, stream_for(wanted.on_gpu || (part.on_gpu && stream != CUEV_THREAD), stream));
  });
}

cuev_status cuev_item_release(cuev_item item, cuev_stream stream) {
  return status_of([&] {
    object_of(item).release(stream_or_thread(stream));
    take(item);
  });
}

cuev_status cuev_item_close(cuev_item item) { return close_handle(item); }
