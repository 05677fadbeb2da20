#include <cuev/client.hpp>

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
#include "client/queue/open_queue.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev {
namespace {

using detail::OpenBuffer;
using detail::OpenChannel;
using detail::OpenEvent;
using detail::OpenQueue;
using proto::Kind;
using EndpointPtr = std::shared_ptr<const detail::Endpoint>;

constexpr int kAttempts = 5;

// What a request is for, as an error's message says it.
struct Purpose {
  std::string_view verb;
  std::string_view what;
  std::optional<std::string_view> name;

  [[nodiscard]] std::string cannot() const {
    const char* unnamed = verb == "open" ? "by token" : "with no name";
    return support::format("cannot {}{}{} {}", verb, what.empty() ? "" : " ", what,
                           name ? support::quote(*name) : unnamed);
  }
};

Purpose purpose_of(const proto::Create& create) { return {"create", noun(create.kind), create.name}; }
Purpose purpose_of(const proto::CreateChannel& create) { return {"create", "channel", create.name}; }
Purpose purpose_of(const proto::CreateQueue& create) { return {"create", "queue", create.name}; }
Purpose purpose_of(const proto::OpenByName& open) { return {"open", noun(open.kind), open.name}; }
Purpose purpose_of(const proto::OpenById& open) { return {"open", noun(open.kind), std::nullopt}; }

// Runs `action` with a session. What a daemon that has gone was asked has gone with it, so a new one is
// asked.
template <class Action>
auto with_session(const EndpointPtr& endpoint, const Purpose& purpose, Action action,
                  support::Deadline deadline = support::Deadline(Timeout{}.duration())) {
  if (purpose.name) proto::check_name(*purpose.name);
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
    detail::rethrow_with(purpose.cannot());
  }
}

template <class Object>
std::shared_ptr<Object> create_object(const EndpointPtr& endpoint, const proto::Create& request) {
  return with_session(endpoint, purpose_of(request), [&](const auto& session) {
    return Object::make(
        {{endpoint, session}, detail::create_on_any_gpu(*session, request, endpoint->timeout)});
  });
}

template <class Object, class Open>
std::shared_ptr<Object> open_at_once(const EndpointPtr& endpoint, const Open& request) {
  return with_session(endpoint, purpose_of(request), [&](const auto& session) {
    return Object::make({{endpoint, session}, session->call(request, endpoint->timeout)});
  });
}

template <class Object>
std::shared_ptr<Object> open_by_name(const EndpointPtr& endpoint, const proto::OpenByName& request,
                                     Timeout timeout) {
  const support::Deadline deadline(timeout.duration());
  return with_session(
      endpoint, purpose_of(request),
      [&](const auto& session) {
        return Object::make(
            {{endpoint, session}, detail::await_name(*session, request, deadline, *endpoint)});
      },
      deadline);
}

template <class Object>
std::shared_ptr<Object> open_by_token(const EndpointPtr& endpoint, proto::OpenById request,
                                      const Token& token) {
  detail::refer_to(token, request);
  return open_at_once<Object>(endpoint, request);
}

proto::Create creating(OptionalName name, Kind kind, std::string gpu, SharedEventOptions options) {
  return {.name = name ? std::optional<std::string>(*name) : std::nullopt,
          .kind = kind,
          .gpu = std::move(gpu),
          .recorder = options.recorder,
          .keep = options.keep,
          .exist_ok = options.exist_ok,
          .timing = options.timing};
}

proto::Create creating_buffer(OptionalName name, std::size_t bytes, std::string gpu, BufferOptions options) {
  proto::Create request =
      creating(name, Kind::buffer, std::move(gpu), {.keep = options.keep, .exist_ok = options.exist_ok});
  request.bytes = bytes;
  return request;
}

proto::CreateChannel creating_channel(OptionalName name, std::size_t slot_bytes, ChannelOptions options) {
  const proto::RingShape shape{options.slots, slot_bytes, options.metadata_bytes,
                               options.mode == ChannelMode::latest};
  shape.check();
  return {.name = name ? std::optional<std::string>(*name) : std::nullopt,
          .keep = options.keep,
          .shape = shape,
          .has_cursors = true};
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
  return SharedEvent(create_object<OpenEvent>(endpoint_, creating(name, Kind::ipc, device.uuid(), options)));
}

SharedEvent Client::create_event(OptionalName name, SharedEventOptions options) const {
  return create_event(name, Device::current(), options);
}

SharedEvent Client::create_counter(OptionalName name, SharedEventOptions options) const {
  return SharedEvent(create_object<OpenEvent>(endpoint_, creating(name, Kind::counter, {}, options)));
}

SharedEvent Client::open_event(std::string_view name, OpenOptions options) const {
  const proto::OpenByName request{.name = std::string(name), .recorder = options.recorder};
  return SharedEvent(open_by_name<OpenEvent>(endpoint_, request, options.timeout));
}

SharedEvent Client::open_event(const Token& token, OpenOptions options) const {
  return SharedEvent(open_by_token<OpenEvent>(endpoint_, {.recorder = options.recorder}, token));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, Host /*host*/,
                                   BufferOptions options) const {
  return SharedBuffer(create_object<OpenBuffer>(endpoint_, creating_buffer(name, bytes, {}, options)));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, const Device& device,
                                   BufferOptions options) const {
  return SharedBuffer(
      create_object<OpenBuffer>(endpoint_, creating_buffer(name, bytes, device.uuid(), options)));
}

SharedBuffer Client::open_buffer(std::string_view name, Timeout timeout) const {
  const proto::OpenByName request{.name = std::string(name), .kind = Kind::buffer};
  return SharedBuffer(open_by_name<OpenBuffer>(endpoint_, request, timeout));
}

SharedBuffer Client::open_buffer(const Token& token) const {
  return SharedBuffer(open_by_token<OpenBuffer>(endpoint_, {.kind = Kind::buffer}, token));
}

Channel Client::create_channel(OptionalName name, std::size_t slot_bytes, Host /*host*/,
                               ChannelOptions options) const {
  const std::size_t bytes = creating_channel(name, slot_bytes, options).shape.buffer_bytes();
  const proto::Create slots{.kind = Kind::buffer, .bytes = bytes, .for_kept = options.keep};
  return starting_afresh([&] {
    auto buffer = std::make_shared<SharedBuffer>(SharedBuffer(create_object<OpenBuffer>(endpoint_, slots)));
    return create_channel(name, slot_bytes, std::move(buffer), options);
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
  proto::CreateChannel request = creating_channel(name, slot_bytes, options);
  if (!buffer)
    throw InvalidArgument(purpose_of(request).cannot() +
                          ": the buffer is null; pass one, a Device or cuev::host");
  const OpenBuffer& memory = detail::ForkAwareHandle<OpenBuffer>::of(buffer->handle_).usable();
  request.table = memory.table_id();
  request.buffer = memory.object();
  const std::optional<Device> gpu = buffer->device();
  const SharedEvent ready = options.kind == EventKind::counter
                                ? create_counter()
                                : create_event({}, gpu ? *gpu : Device::current());
  request.ready = ready.handle_->info().object();
  return Channel(with_session(endpoint_, purpose_of(request), [&](const auto& session) {
    auto channel =
        OpenChannel::make({{endpoint_, session}, session->call(request, endpoint_->timeout)}, buffer);
    if (options.keep) channel->note_it_may_outlast_us();
    return channel;
  }));
}

Channel Client::open_channel(std::string_view name, Timeout timeout) const {
  const proto::OpenByName request{.name = std::string(name), .kind = Kind::channel};
  return Channel(open_by_name<OpenChannel>(endpoint_, request, timeout));
}

Channel Client::open_channel(const Token& token) const {
  return Channel(open_by_token<OpenChannel>(endpoint_, {.kind = Kind::channel}, token));
}

Channel detail::Access::open_channel_at_once(const Client& client, std::string_view name) {
  const proto::OpenByName request{.name = std::string(name), .kind = Kind::channel};
  return Channel(open_at_once<OpenChannel>(client.endpoint_, request));
}

Queue Client::create_queue(OptionalName name, QueueOptions options) const {
  const proto::CreateQueue request{std::optional<std::string>(name), {options.max_items, options.max_bytes}};
  auto queue = open_at_once<OpenQueue>(endpoint_, request);
  if (options.kind == EventKind::ipc) queue->core().state().header().uses_ipc_events = 1;
  return Queue(std::move(queue));
}

Queue Client::open_queue(std::string_view name, Timeout timeout) const {
  const proto::OpenByName request{.name = std::string(name), .kind = Kind::queue};
  return Queue(open_by_name<OpenQueue>(endpoint_, request, timeout));
}

Queue Client::open_queue(const Token& token) const {
  return Queue(open_by_token<OpenQueue>(endpoint_, {.kind = Kind::queue}, token));
}

void Client::remove(std::string_view name) const {
  const proto::Remove request{std::string(name)};
  with_session(endpoint_, {"remove", "", name},
               [&](const auto& session) { session->call(request, endpoint_->timeout); });
}

const std::string& Client::socket() const { return endpoint_->socket; }

}  // namespace cuev
