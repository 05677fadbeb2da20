#include <cuev/client.hpp>

#include <fmt/format.h>
#include "client/access.hpp"
#include "client/buffer_hold.hpp"
#include "client/channel/channel_hold.hpp"
#include "client/creation.hpp"
#include "client/handle.hpp"
#include "client/warnings.hpp"
#include "proto/socket_path.hpp"
#include "support/text.hpp"

namespace cuev {
namespace {

using detail::BufferHold;
using detail::ChannelHold;
using detail::EventHold;
using proto::Kind;
using proto::Op;
using proto::Request;
using EndpointPtr = std::shared_ptr<const detail::Endpoint>;

constexpr int kAttempts = 5;
// The caller's time is up by then, so a daemon that is slow to suggest names is not waited for.
constexpr std::chrono::milliseconds kSuggestionTimeout{250};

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
      const auto session = detail::Process::get().session(endpoint->within(deadline.left()));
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

template <class Hold>
std::shared_ptr<Hold> request_hold(const EndpointPtr& endpoint, const Request& request) {
  return with_session(endpoint, request, [&](const auto& session) {
    return Hold::make({endpoint, session, detail::call_with_help(*session, request, endpoint->timeout)});
  });
}

std::optional<detail::Response> wait_for_name(detail::Session& session, Request request,
                                              support::Deadline deadline) {
  request.wait = true;
  return session.try_call(request, deadline, [&, warned = false](std::chrono::nanoseconds waited) mutable {
    if (!detail::is_overdue(waited) || std::exchange(warned, true)) return;
    detail::warn_of_long_wait(
        fmt::format("{} {} to be created", noun(request.kind), support::quote(*request.name)));
  });
}

// It asks without waiting first, which tells a missing name from a daemon that does not answer.
detail::Response await_name(detail::Session& session, Request request, support::Deadline deadline,
                            const detail::Endpoint& endpoint) {
  request.suggest = deadline.passed();
  std::string answer;
  try {
    return session.call(request, endpoint.within(deadline.left()).timeout);
  } catch (const NotFound& error) {
    answer = error.what();
  }
  if (!request.suggest) {
    if (auto response = wait_for_name(session, request, deadline)) return std::move(*response);
    request.suggest = true;
    try {
      if (auto response = session.try_call(request, support::Deadline(kSuggestionTimeout)))
        return std::move(*response);
    } catch (const NotFound& error) {
      answer = error.what();
    }
  }
  const std::size_t suggestion = answer.find(';');
  throw NotFound(fmt::format(
      "the name did not appear in time at {}; check that its creator is running, still holds it, and uses "
      "the same socket{}",
      support::quote(session.socket()), suggestion != std::string::npos ? answer.substr(suggestion) : ""));
}

template <class Hold>
std::shared_ptr<Hold> open_by_name(const EndpointPtr& endpoint, const Request& request, Timeout timeout) {
  const support::Deadline deadline(timeout.duration());
  return with_session(
      endpoint, request,
      [&](const auto& session) {
        return Hold::make({endpoint, session, await_name(*session, request, deadline, *endpoint)});
      },
      deadline);
}

template <class Hold>
std::shared_ptr<Hold> open_by_token(const EndpointPtr& endpoint, Request request, const Token& token) {
  detail::refer_to(token, request);
  return request_hold<Hold>(endpoint, request);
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
  detail::Process::get().session(*endpoint);
  return Client(std::move(endpoint));
}

SharedEvent Client::create_event(OptionalName name, const Device& device, SharedEventOptions options) const {
  return SharedEvent(request_hold<EventHold>(endpoint_, creating(name, Kind::ipc, device.uuid(), options)));
}

SharedEvent Client::create_event(OptionalName name, SharedEventOptions options) const {
  return create_event(name, Device::current(), options);
}

SharedEvent Client::create_counter(OptionalName name, SharedEventOptions options) const {
  return SharedEvent(request_hold<EventHold>(endpoint_, creating(name, Kind::counter, {}, options)));
}

SharedEvent Client::open_event(std::string_view name, OpenOptions options) const {
  const Request request{.op = Op::open, .name = std::string(name), .recorder = options.recorder};
  return SharedEvent(open_by_name<EventHold>(endpoint_, request, options.timeout));
}

SharedEvent Client::open_event(const Token& token, OpenOptions options) const {
  return SharedEvent(
      open_by_token<EventHold>(endpoint_, {.op = Op::open, .recorder = options.recorder}, token));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, Host /*host*/,
                                   BufferOptions options) const {
  return SharedBuffer(request_hold<BufferHold>(endpoint_, creating_buffer(name, bytes, {}, options)));
}

SharedBuffer Client::create_buffer(OptionalName name, std::size_t bytes, const Device& device,
                                   BufferOptions options) const {
  return SharedBuffer(
      request_hold<BufferHold>(endpoint_, creating_buffer(name, bytes, device.uuid(), options)));
}

SharedBuffer Client::open_buffer(std::string_view name, Timeout timeout) const {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::buffer};
  return SharedBuffer(open_by_name<BufferHold>(endpoint_, request, timeout));
}

SharedBuffer Client::open_buffer(const Token& token) const {
  return SharedBuffer(open_by_token<BufferHold>(endpoint_, {.op = Op::open, .kind = Kind::buffer}, token));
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
  const BufferHold& memory = detail::Handle<BufferHold>::of(buffer->handle_).usable();
  request.table = memory.table_id();
  request.buffer = memory.object();
  const std::optional<Device> gpu = buffer->device();
  const SharedEvent ready = options.kind == EventKind::counter
                                ? create_counter()
                                : create_event({}, gpu ? *gpu : Device::current());
  request.ready = ready.handle_->facts().object();
  return Channel(with_session(endpoint_, request, [&](const auto& session) {
    auto hold = ChannelHold::make({endpoint_, session, session->call(request, endpoint_->timeout)}, buffer);
    if (options.keep) hold->note_it_may_outlast_us();
    return hold;
  }));
}

Channel Client::open_channel(std::string_view name, Timeout timeout) const {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::channel};
  return Channel(open_by_name<ChannelHold>(endpoint_, request, timeout));
}

Channel Client::open_channel(const Token& token) const {
  return Channel(open_by_token<ChannelHold>(endpoint_, {.op = Op::open, .kind = Kind::channel}, token));
}

Channel detail::Access::open_channel_at_once(const Client& client, std::string_view name) {
  const Request request{.op = Op::open, .name = std::string(name), .kind = Kind::channel};
  return Channel(request_hold<ChannelHold>(client.endpoint_, request));
}

void Client::remove(std::string_view name) const {
  const Request request{.op = Op::remove, .name = std::string(name)};
  with_session(endpoint_, request, [&](const auto& session) { session->call(request, endpoint_->timeout); });
}

const std::string& Client::socket() const { return endpoint_->socket; }

}  // namespace cuev
