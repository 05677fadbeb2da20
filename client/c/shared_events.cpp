#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

namespace {

SharedEventOptions event_options(const cuev_options* options) {
  const Flags flags(options, CUEV_RECORDER | CUEV_KEEP | CUEV_EXIST_OK | CUEV_TIMING);
  return {.recorder = flags.has(CUEV_RECORDER),
          .keep = flags.has(CUEV_KEEP),
          .exist_ok = flags.has(CUEV_EXIST_OK),
          .timing = flags.has(CUEV_TIMING)};
}

}  // namespace

cuev_status cuev_counter_create(cuev_client client, const char* name, const cuev_options* options,
                                cuev_event* event) {
  return open_handle(
      event, [&] { return object_of(client).create_counter(name_or_none(name), event_options(options)); });
}

cuev_status cuev_event_create(cuev_client client, const char* name, int device, const cuev_options* options,
                              cuev_event* event) {
  return open_handle(event, [&] {
    const Client& creator = object_of(client);
    if (device == CUEV_HOST) throw InvalidArgument("an ipc event needs a GPU; use cuev_counter_create");
    return creator.create_event(name_or_none(name), Device::ordinal(device), event_options(options));
  });
}

cuev_status cuev_event_open(cuev_client client, const char* name, int64_t timeout,
                            const cuev_options* options, cuev_event* event) {
  return open_handle(event, [&] {
    const Flags flags(options, CUEV_BY_TOKEN | CUEV_RECORDER);
    const OpenOptions open{timeout_of(timeout), flags.has(CUEV_RECORDER)};
    const std::string text(required_name(name));
    return flags.has(CUEV_BY_TOKEN) ? object_of(client).open_event(Token(text), open)
                                    : object_of(client).open_event(text, open);
  });
}

cuev_status cuev_event_record(cuev_event event, cuev_stream stream, int64_t timeout, uint64_t* ticket) {
  return status_of([&] {
    const SharedEvent& shared = object_of(event);
    const Ticket recorded = stream == CUEV_THREAD ? shared.record(host, timeout_of(timeout))
                                                  : shared.record(stream_of(stream), timeout_of(timeout));
    if (ticket != nullptr) *ticket = recorded.value();
  });
}

cuev_status cuev_event_block(cuev_event event, cuev_stream stream, uint64_t ticket, int64_t timeout) {
  if (stream == CUEV_THREAD) return cuev_event_synchronize(event, ticket, timeout);
  return status_of(
      [&] { object_of(event).block(stream_of(stream), ticket_of(ticket), timeout_of(timeout)); });
}

cuev_status cuev_event_synchronize(cuev_event event, uint64_t ticket, int64_t timeout) {
  return status_of([&] { object_of(event).synchronize(ticket_of(ticket), timeout_of(timeout)); });
}

cuev_status cuev_event_query(cuev_event event, uint64_t ticket, int* is_complete) {
  return give(is_complete, [&] { return object_of(event).query(ticket_of(ticket)) ? 1 : 0; });
}

cuev_status cuev_event_wait_next(cuev_event event, uint64_t after, int64_t timeout, uint64_t* ticket) {
  return give(ticket, [&] {
    const SharedEvent& shared = object_of(event);
    return shared.wait_next(after == CUEV_LATEST ? shared.issued() : Ticket{after}, timeout_of(timeout))
        .value();
  });
}

cuev_status cuev_event_tickets(cuev_event event, uint64_t* issued, uint64_t* completed) {
  // In this order, the second is never below the first.
  const cuev_status status = give(completed, [&] { return object_of(event).completed().value(); });
  return status != CUEV_OK ? status : give(issued, [&] { return object_of(event).issued().value(); });
}

cuev_status cuev_event_elapsed(cuev_event start, uint64_t start_ticket, cuev_event end, uint64_t end_ticket,
                               double* milliseconds) {
  return give(milliseconds, [&] {
    const SharedEvent& first = object_of(start);
    const SharedEvent& second = object_of(end);
    return first
        .elapsed_time(ticket_of(start_ticket).value_or(first.issued()), second,
                      ticket_of(end_ticket).value_or(second.issued()))
        .count();
  });
}

cuev_status cuev_event_ipc_handle(cuev_event event, cuev_ipc_handle* handle) {
  return give(handle, [&] { return std::bit_cast<cuev_ipc_handle>(object_of(event).ipc_handle().bytes); });
}

cuev_status cuev_event_name(cuev_event event, const char** name) { return give_name(event, name); }

cuev_status cuev_event_share(cuev_event event, char* token, size_t capacity) {
  return give_token(event, token, capacity);
}

cuev_status cuev_event_close(cuev_event event) { return close_handle(event); }

cuev_status cuev_event_abandon(cuev_event event, const char* cause) { return abandon_handle(event, cause); }
