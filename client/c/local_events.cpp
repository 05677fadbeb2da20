#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

cuev_status cuev_local_event_create(const cuev_options* options, cuev_local_event* event) {
  return open_handle(event, [&] {
    const Flags flags(options, CUEV_TIMING | CUEV_BLOCKING_SYNC | CUEV_IPC);
    return Event({.timing = flags.has(CUEV_TIMING),
                  .blocking = flags.has(CUEV_BLOCKING_SYNC),
                  .interprocess = flags.has(CUEV_IPC)});
  });
}

cuev_status cuev_local_event_open(int device, const cuev_ipc_handle* handle, cuev_local_event* event) {
  return open_handle(event, [&] {
    IpcHandle copy;
    copy.bytes = std::bit_cast<decltype(copy.bytes)>(required(handle, "the ipc handle"));
    return Event::from_ipc_handle(Device::ordinal(device), copy);
  });
}

cuev_status cuev_local_event_record(cuev_local_event event, cuev_stream stream) {
  return status_of([&] { object_of(event).record(stream_of(stream)); });
}

cuev_status cuev_local_event_block(cuev_local_event event, cuev_stream stream) {
  return status_of([&] { object_of(event).block(stream_of(stream)); });
}

cuev_status cuev_local_event_synchronize(cuev_local_event event, int64_t timeout) {
  return status_of([&] { object_of(event).synchronize(timeout_of(timeout)); });
}

cuev_status cuev_local_event_query(cuev_local_event event, int* is_complete) {
  return give(is_complete, [&] { return object_of(event).query() ? 1 : 0; });
}

cuev_status cuev_local_event_elapsed(cuev_local_event start, cuev_local_event end, double* milliseconds) {
  return give(milliseconds, [&] { return object_of(start).elapsed_time(object_of(end)).count(); });
}

cuev_status cuev_local_event_ipc_handle(cuev_local_event event, cuev_ipc_handle* handle) {
  return give(handle, [&] { return std::bit_cast<cuev_ipc_handle>(object_of(event).ipc_handle().bytes); });
}

cuev_status cuev_local_event_close(cuev_local_event event) { return close_handle(event); }
