#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

cuev_status cuev_event_pollable(cuev_event event, uint64_t ticket, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(event), ticket_of(ticket)}); });
}

cuev_status cuev_consumer_pollable(cuev_consumer consumer, cuev_stream stream, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(consumer), stream_or_thread(stream)}); });
}

cuev_status cuev_producer_pollable(cuev_producer producer, cuev_stream stream, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(producer), stream_or_thread(stream)}); });
}

cuev_status cuev_queue_get_pollable(cuev_queue queue, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(queue), QueueCall::get}); });
}

cuev_status cuev_queue_next_pollable(cuev_queue queue, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(queue), QueueCall::next}); });
}

cuev_status cuev_queue_put_pollable(cuev_queue queue, cuev_pollable* pollable) {
  return open_handle(pollable, [&] { return Pollable({object_of(queue), QueueCall::put}); });
}

cuev_status cuev_pollable_fd(cuev_pollable pollable, int* fd) {
  return give(fd, [&] { return object_of(pollable).fd(); });
}

cuev_status cuev_pollable_reset(cuev_pollable pollable) {
  return status_of([&] { object_of(pollable).reset(); });
}

cuev_status cuev_pollable_reset_to(cuev_pollable pollable, cuev_event event, uint64_t ticket) {
  return status_of([&] { object_of(pollable).reset({object_of(event), ticket_of(ticket)}); });
}

cuev_status cuev_pollable_close(cuev_pollable pollable) { return close_handle(pollable); }
