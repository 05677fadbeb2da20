#include <cuev/client.hpp>

#include <fmt/format.h>

#include "client/access.hpp"
#include "client/buffer/open_buffer.hpp"
#include "client/channel/open_channel.hpp"
#include "client/connection/connect.hpp"
#include "client/connection/create_on_gpu.hpp"
#include "client/connection/fork_aware_handle.hpp"
#include "client/connection/open_by_name.hpp"
#include "client/connection/open_object.hpp"
#include "client/connection/session_list.hpp"
#include "client/event/open_event.hpp"
#include "proto/socket_path.hpp"
#include "support/text.hpp"

namespace cuev {
namespace {

using detail::OpenBuffer;
using detail::OpenChannel;
using detail::OpenEvent;
using proto::Kind;
using proto::Op;
using proto::Request;
using EndpointPtr = std::shared_ptr<const detail::Endpoint>;

constexpr int kAttempts = 5;

std::string describe(const Request& request) {
  const char* verb = request.op == Op::create ? "create" : request.op == Op::open ? "open" : "remove";
  const std::string what = request.op == Op::remove ? "" : fmt::format(" {}", noun(request.kind));
  const char* unnamed = request.op == Op::open ? "by token" : "with no name";
  return fmt::format("cannot {}{} {}", verb, what, request.name ? support::quote(*request.name) : unnamed);
}

// Runs `action` with a session. What a daemon that has gone was asked has gone with it, so a new one is
// asked.
template <class Action>
auto with_session(const EndpointPtr& endpoint, const Request& request, Action action,
                  support::Deadline deadline = support::Deadline(Timeout{}.duration())) {
  if (request.name) proto::check_name(*request.name);
  try {
    for (int attempt = 1;; ++attempt) {
      const auto session = detail::SessionList::get().connect(endpoint->within(deadline.left()));
      try {
        return action(session);
      } catch (const DaemonLost&) {
        if (attempt == kAttempts) throw;
      }
    }
  } catch (const Error&) {
    detail::rethrow_with(describe(request));
  }
}

template <class Object>
std::shared_ptr<Object> request_object(const EndpointPtr& endpoint, const Request& request) {
  return with_session(endpoint, request, [&](const auto& session) {
    return Object::make(
        {{endpoint, session}, detail::create_on_any_gpu(*session, request, endpoint->timeout)});
  });
}

template <class Object>
std::shared_ptr<Object> open_by_name(const EndpointPtr& endpoint, const Request& request, Timeout timeout) {
  const support::Deadline deadline(timeout.duration());
  return with_session(
      endpoint, request,
      [&](const auto& session) {
        return Object::make(
            {{endpoint, session}, detail::await_name(*session, request, deadline, *endpoint)});
      },
      deadline);
}

template <class Object>
std::shared_ptr<Object> open_by_token(const EndpointPtr& endpoint, Request request, const Token& token) {
  detail::refer_to(token, request);
  return request_object<Object>(endpoint, request);
}

Request creating(OptionalName name, Kind kind, std::string gpu, SharedEventOptions options) {
  return {.op = Op::create,
          .name = name ? std::optional<std::string>(*name) : std::nullopt,
          .kind = kind,
          .gpu = std::move(gpu),
          .recorder = options.recorder,
          .keep = options.keep,
          .exist_ok = options.exist_ok,
          .timing = options.timing};
}

Request creating_buffer(OptionalName name, std::size_t bytes, std::string gpu, BufferOptions options) {
  Request request =
      creating(name, Kind::buffer, std::move(gpu), {.keep = options.keep, .exist_ok = options.exist_ok});
  request.bytes = bytes;
  return request;
}

Request creating_channel(OptionalName name, std::size_t slot_bytes, ChannelOptions options) {
  Request request = creating(name, Kind::channel, {}, {.keep = options.keep});
  request.shape = {options.slots, slot_bytes, options.metadata_bytes, options.mode == ChannelMode::latest};
  request.shape.check();
  request.has_cursors = true;
  return request;
}

// A channel takes several requests, and the parts that one daemon made are of no use to its successor.
template <class Create>
Channel starting_afresh(Create create) {
  for (int attempt = 1;; ++attempt) {
    try {
      return create();
    } catch (const NotFound&) {
      if (attempt == kAttempts) throw;
    }
  }
}

}  // namespace

Client::Client(EndpointPtr endpoint) : endpoint_(std::move(endpoint)) {}

Client Client::connect(const ConnectOptions& options) {
  auto endpoint = std::make_shared<const detail::Endpoint>(
      detail::Endpoint{proto::socket_path(options.socket), options.timeout});
  detail::SessionList::get().connect(*endpoint);
  return Client(std::move(endpoint));
}

SharedEvent Client::create_event(OptionalName name, const Device& device, SharedEventOptions options) const {
  return SharedEvent(request_object<OpenEvent>(endpoint_, creating(name, Kind::ipc, device.uuid(), options)));
}

SharedEvent Client::create_event(OptionalName name, SharedEventOptions options) const {
  return create_event(name, Device::current(), options);
}

SharedEvent Client::create_counter(OptionalName name, SharedEventOptions options) const {
  return SharedEvent(request_object<OpenEvent>(endpoint_, creating(name, Kind::counter, {}, options)));
}

SharedEvent Client::open_event(std::string_view name, OpenOptions options) const {
  const Request request{.op = Op::open, .name = std::string(name), .recorder = options.recorder};
  return SharedEvent(open_by_name<OpenEvent>(endpoint_, request, options.timeout));
}

SharedEvent Client::open_event(const Token& token, OpenOptions options) const {
  return SharedEvent(
      open_by_token<OpenEvent>(endpoint_, {.op = Op::open, .recorder = options.recorder}, token));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, Host /*host*/,
                                   BufferOptions options) const {
  return SharedBuffer(request_object<OpenBuffer>(endpoint_, creating_buffer(name, bytes, {}, options)));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, const Device& device,
                                   BufferOptions options) const {
  return SharedBuffer(
      request_object<OpenBuffer>(endpoint_, creating_buffer(name, bytes, device.uuid(), options)));
}

SharedBuffer Client::open_buffer(std::string_view name, Timeout timeout) const {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::buffer};
  return SharedBuffer(open_by_name<OpenBuffer>(endpoint_, request, timeout));
}

SharedBuffer Client::open_buffer(const Token& token) const {
  return SharedBuffer(open_by_token<OpenBuffer>(endpoint_, {.op = Op::open, .kind = Kind::buffer}, token));
}

Channel Client::create_channel(OptionalName name, std::size_t slot_bytes, Host /*host*/,
                               ChannelOptions options) const {
  const std::size_t bytes = creating_channel(name, slot_bytes, options).shape.buffer_bytes();
  return starting_afresh([&] {
    return create_channel(name, slot_bytes, std::make_shared<SharedBuffer>(create_buffer({}, bytes, host)),
                          options);
  });
}

Channel Client::create_channel(OptionalName name, std::size_t slot_bytes, const Device& device,
                               ChannelOptions options) const {
  const std::size_t bytes = creating_channel(name, slot_bytes, options).shape.buffer_bytes();
  return starting_afresh([&] {
    return create_channel(name, slot_bytes, std::make_shared<SharedBuffer>(create_buffer({}, bytes, device)),
                          options);
  });
}

Channel Client::create_channel(OptionalName name, std::size_t slot_bytes,
                               std::shared_ptr<const SharedBuffer> buffer, ChannelOptions options) const {
  Request request = creating_channel(name, slot_bytes, options);
  if (!buffer)
    throw InvalidArgument(describe(request) + ": the buffer is null; pass one, a Device or cuev::host");
  const OpenBuffer& memory = detail::ForkAwareHandle<OpenBuffer>::of(buffer->handle_).usable();
  request.table = memory.table_id();
  request.buffer = memory.object();
  const std::optional<Device> gpu = buffer->device();
  const SharedEvent ready = options.kind == EventKind::counter
                                ? create_counter()
                                : create_event({}, gpu ? *gpu : Device::current());
  request.ready = ready.handle_->info().object();
  return Channel(with_session(endpoint_, request, [&](const auto& session) {
    auto channel =
        OpenChannel::make({{endpoint_, session}, session->call(request, endpoint_->timeout)}, buffer);
    if (options.keep) channel->note_it_may_outlast_us();
    return channel;
  }));
}

Channel Client::open_channel(std::string_view name, Timeout timeout) const {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::channel};
  return Channel(open_by_name<OpenChannel>(endpoint_, request, timeout));
}

Channel Client::open_channel(const Token& token) const {
  return Channel(open_by_token<OpenChannel>(endpoint_, {.op = Op::open, .kind = Kind::channel}, token));
}

Channel detail::Access::open_channel_at_once(const Client& client, std::string_view name) {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::channel};
  return Channel(request_object<OpenChannel>(client.endpoint_, request));
}

void Client::remove(std::string_view name) const {
  const Request request{.op = Op::remove, .name = std::string(name)};
  with_session(endpoint_, request, [&](const auto& session) { session->call(request, endpoint_->timeout); });
}

const std::string& Client::socket() const { return endpoint_->socket; }

}  // namespace cuev
