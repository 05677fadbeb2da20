#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

cuev_status cuev_buffer_create(cuev_client client, const char* name, size_t bytes, int device,
                               const cuev_options* options, cuev_buffer* buffer) {
  return open_handle(buffer, [&] {
    const Flags flags(options, CUEV_KEEP | CUEV_EXIST_OK);
    const BufferOptions wanted{.keep = flags.has(CUEV_KEEP), .exist_ok = flags.has(CUEV_EXIST_OK)};
    return on_device(device, [&](const auto& where) {
      return object_of(client).create_buffer(name_or_none(name), bytes, where, wanted);
    });
  });
}

cuev_status cuev_buffer_open(cuev_client client, const char* name, int64_t timeout,
                             const cuev_options* options, cuev_buffer* buffer) {
  const auto open = [&](const auto&... key) { return object_of(client).open_buffer(key...); };
  return open_handle(buffer, [&] { return by_name_or_token(name, timeout, options, open); });
}

cuev_status cuev_buffer_data(cuev_buffer buffer, void** data, size_t* bytes, int* on_gpu) {
  return status_of([&] {
    const SharedBuffer& shared = object_of(buffer);
    give_memory(shared, shared.device().has_value(), data, bytes, on_gpu);
  });
}

cuev_status cuev_buffer_pin(cuev_buffer buffer) {
  return status_of([&] { object_of(buffer).pin(); });
}

cuev_status cuev_buffer_name(cuev_buffer buffer, const char** name) { return give_name(buffer, name); }

cuev_status cuev_buffer_share(cuev_buffer buffer, char* token, size_t capacity) {
  return give_token(buffer, token, capacity);
}

cuev_status cuev_buffer_close(cuev_buffer buffer) { return close_handle(buffer); }
