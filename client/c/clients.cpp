#include "client/c/arguments.hpp"

using namespace cuev;
using namespace cuev::detail::c;

const char* cuev_version() { return CUEV_VERSION; }

cuev_status cuev_device_count(int* count) {
  return give(count, [] { return Device::count(); });
}

void cuev_prepare_for_exit() {
  status_of([] { prepare_for_exit(); });
}

cuev_status cuev_connect(const cuev_connect_options* options, cuev_client* client) {
  return open_handle(client, [&] {
    const cuev_connect_options given = read_options(options);
    return Client::connect({given.socket != nullptr ? given.socket : "",
                            given.timeout != 0 ? timeout_of(given.timeout) : default_timeout});
  });
}

cuev_status cuev_remove(cuev_client client, const char* name) {
  return status_of([&] { object_of(client).remove(required_name(name)); });
}

cuev_status cuev_client_close(cuev_client client) { return close_handle(client); }
