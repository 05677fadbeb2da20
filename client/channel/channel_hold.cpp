#include "client/channel/channel_hold.hpp"

#include <fmt/format.h>
#include "client/buffer_hold.hpp"
#include "client/warnings.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;
using proto::Op;

namespace {

proto::Ring map_ring(const Grant& grant) {
  const proto::Reply& reply = grant.response.reply;
  if (reply.bytes < reply.shape.control_bytes()) {
    throw InvalidArgument(fmt::format("the daemon at {} is too old for this release's channels; restart it",
                                      support::quote(grant.session->socket())));
  }
  return {grant.response.fd.get(), reply.shape};
}

}  // namespace

OpenChannel::OpenChannel(const Grant& grant, const std::shared_ptr<const SharedBuffer>& buffer)
    : connection_{grant.endpoint, grant.session, {}},
      granted_(grant.response.reply),
      ring_(map_ring(grant)),
      stride_(granted_.shape.slot_stride()),
      shared_buffer_(buffer),
      buffer_(buffer.get()),
      host_memory_(buffer->device() ? nullptr : static_cast<const std::byte*>(buffer->data())),
      is_early_(granted_.is_early) {
  ++ring_.header().openings;
}

void OpenChannel::leave() const noexcept {
  stop_being_early();
  try {
    connection_.session->send_close(granted_.id, false);
    proto::RingHeader& header = ring_.header();
    // Nobody else could have opened one that has neither a name nor a token.
    if (--header.openings != 0 || granted_.shape.latest || granted_.name.starts_with("unnamed/")) return;
    if (const std::uint64_t received = ring_.furthest_received(); received < header.last_ticket) {
      warn(
          fmt::format("{} has gone with {} message(s) that nobody received; to keep them, have the producer "
                      "call wait_for_delivery, or create it with keep",
                      describe(), header.last_ticket - received));
    }
  } catch (const std::exception&) {
    return;  // out of memory: the daemon takes the hold back when this process ends
  }
}

void OpenChannel::stop_being_early() const {
  if (is_early_.exchange(false)) ++ring_.header().arrived;
}

proto::Request OpenChannel::about_it(Op op) const {
  return {.op = op, .table = connection_.session->table_id(), .channel = granted_.object};
}

void OpenChannel::describe_as(std::string_view role, std::string_view awaited) const {
  if (inherited()) return;
  if (!is_described_.exchange(true)) ++ring_.header().openings;  // the library answers for its messages
  proto::Request request = about_it(Op::describe);
  request.role = role.substr(0, proto::kLongestDescription);
  request.awaited = awaited.substr(0, proto::kLongestDescription);
  if (description_->set(request.role, request.awaited)) connection_.session->post(request);
}

std::shared_ptr<EventHold> OpenChannel::open_done(std::uint64_t id, const EventHold& ready,
                                                  Timeout timeout) const {
  return described(ready.is_ipc()
                       ? EventHold::open(connection_, id, timeout)
                       : EventHold::open_to_wait(connection_, id, granted_.name + "#done", timeout));
}

Grant OpenChannel::join(proto::Request request) const {
  request.recorder = request.has_cursors = true;
  request.table = connection_.session->table_id();
  request.channel = granted_.object;
  try {
    return {connection_.endpoint, connection_.session,
            connection_.session->call(request, connection_.endpoint->timeout)};
  } catch (const Error&) {
    rethrow_with(fmt::format("cannot become {} of {}", request.op == Op::open ? "the producer" : "a consumer",
                             describe()));
  }
}

std::string OpenChannel::describe() const { return "channel " + support::quote(granted_.name); }

void OpenChannel::throw_inherited(const char* role) const {
  throw Closed(fmt::format(
      "the {} of {} came through a fork, and stays with the parent; get one from the channel instead", role,
      describe()));
}

void OpenChannel::throw_daemon_lost(const char* missing) const {
  throw DaemonLost(fmt::format(
      "{} still lacks {}, and nobody can join it since its daemon at {} has gone; create a new channel",
      describe(), missing, support::quote(connection_.session->socket())));
}

void OpenChannel::throw_ended(const EventHold& ready, std::uint64_t ticket, Health health) const {
  if (health == Health::orphaned) throw_daemon_lost("a producer");
  if (!has_seen_end_.exchange(true)) connection_.session->post(about_it(Op::saw_end));
  if (health == Health::broken || ring_.header().finished == 0) throw ready.producer_lost(ticket, health);
  throw EndOfStream(
      fmt::format("{} has ended: its producer closed it before message {}", describe(), ticket));
}

void OpenChannel::synchronize(EventHold& ready, std::uint64_t ticket, Timeout timeout) const {
  try {
    ready.synchronize(ticket, {timeout, WaitPolicy::sleep});
  } catch (const Error& error) {
    const auto* lost = dynamic_cast<const EventEnded*>(&error);
    if (lost != nullptr && lost->event != ready.event_id()) throw;
    const proto::Progress progress = ready.observe();
    if (progress.completed >= ticket) return;
    if (progress.health == Health::open) throw;
    telling([&] { throw_ended(ready, ticket, progress.health); });
  }
}

std::shared_ptr<ChannelHold> ChannelHold::make(const Grant& grant,
                                               std::shared_ptr<const SharedBuffer> buffer) {
  std::shared_ptr<const OpenChannel> channel;
  try {
    if (!buffer) {
      const proto::Request request{.op = Op::open,
                                   .kind = proto::Kind::buffer,
                                   .table = grant.session->table_id(),
                                   .object = grant.response.reply.buffer};
      buffer = std::make_shared<SharedBuffer>(SharedBuffer(BufferHold::make(
          {grant.endpoint, grant.session, grant.session->call(request, grant.endpoint->timeout)})));
    }
    channel = std::make_shared<OpenChannel>(grant, buffer);
  } catch (...) {
    grant.session->send_close(grant.response.reply.id, false);
    throw;
  }
  const std::shared_ptr<const void> name(nullptr, [channel](const void* /*none*/) { channel->leave(); });
  return std::make_shared<ChannelHold>(grant, ChannelUse{channel, name, std::move(buffer)});
}

ChannelHold::ChannelHold(const Grant& grant, ChannelUse use)
    : Hold(grant), ready_(use.channel->open_ready()), use_(std::move(use)) {}

ChannelUse ChannelHold::use() const {
  const std::lock_guard lock(mutex_);
  require_open();
  return use_;
}

void ChannelHold::close() noexcept {
  if (!mark_closed()) return;
  ready_->close();
  const std::lock_guard lock(mutex_);
  use_ = {};
}

}  // namespace cuev::detail
