#include "client/channel/channel_hold.hpp"

#include "client/buffer_hold.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;
using proto::Op;
using support::concat;

OpenChannel::OpenChannel(const Grant& grant, std::shared_ptr<const SharedBuffer> buffer)
    : endpoint_(grant.endpoint),
      session_(grant.session),
      granted_(grant.response.reply),
      ring_(grant.response.fd.get(), granted_.shape),
      stride_(granted_.shape.slot_stride()),
      buffer_(std::move(buffer)),
      host_memory_(buffer_->device() ? nullptr : static_cast<const std::byte*>(buffer_->data())) {}

OpenChannel::~OpenChannel() {
  try {
    session_->send_close(granted_.id, false);
  } catch (const std::exception&) {
    return;  // out of memory: the daemon takes the hold back when this process ends
  }
}

std::shared_ptr<EventHold> OpenChannel::open_event(std::uint64_t id, Timeout timeout) const {
  const proto::Request request{.op = Op::open, .table = session_->table_id(), .object = id};
  return EventHold::make({endpoint_, session_, session_->call(request, endpoint_->within(timeout).timeout)});
}

std::shared_ptr<EventHold> OpenChannel::open_done(std::uint64_t id, const EventHold& ready,
                                                  Timeout timeout) const {
  try {
    return open_event(id, timeout);
  } catch (const DaemonLost&) {
    if (ready.is_ipc()) throw;
    // A killed daemon's socket closes a moment before its lock goes.
    for (Pacer pacer(endpoint_->timeout, WaitPolicy::sleep); !session_->daemon_has_ended(); pacer.nap()) {
      if (!pacer.advance()) throw;
    }
    return EventHold::make_seatless(
        {endpoint_, session_, {{.object = id, .name = granted_.name + "#done"}, {}}});
  }
}

Grant OpenChannel::join(proto::Request request) const {
  request.recorder = true;
  request.table = session_->table_id();
  request.channel = granted_.object;
  try {
    return {endpoint_, session_, session_->call(request, endpoint_->timeout)};
  } catch (const Error&) {
    rethrow_with(
        concat("cannot become ", request.op == Op::open ? "the producer" : "a consumer", " of ", describe()));
  }
}

std::string OpenChannel::describe() const { return "channel " + support::quote(granted_.name); }

void OpenChannel::throw_inherited(const char* role) const {
  throw Closed(concat("the ", role, " of ", describe(),
                      " came through a fork, and stays with the parent; get one from the channel instead"));
}

void OpenChannel::throw_daemon_lost(const char* missing) const {
  throw DaemonLost(concat(describe(), " still lacks ", missing,
                          ", and nobody can join it since its daemon at ", support::quote(session_->socket()),
                          " has gone; create a new channel"));
}

void OpenChannel::throw_ended(const EventHold& ready, std::uint64_t ticket, Health health) const {
  if (health == Health::orphaned) throw_daemon_lost("a producer");
  if (health == Health::broken || ring_.header().finished == 0) throw ready.producer_lost(ticket, health);
  throw EndOfStream(concat(describe(), " has ended: its producer closed it before message ", ticket));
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
    channel = std::make_shared<OpenChannel>(grant, std::move(buffer));
  } catch (...) {
    grant.session->send_close(grant.response.reply.id, false);
    throw;
  }
  return std::make_shared<ChannelHold>(grant, std::move(channel));
}

ChannelHold::ChannelHold(const Grant& grant, std::shared_ptr<const OpenChannel> channel)
    : Hold(grant), ready_(channel->open_ready()), channel_(std::move(channel)) {}

std::shared_ptr<const OpenChannel> ChannelHold::open() const {
  const std::lock_guard lock(mutex_);
  require_open();
  return channel_;
}

void ChannelHold::close() noexcept {
  if (!mark_closed()) return;
  ready_->close();
  const std::lock_guard lock(mutex_);
  channel_.reset();
}

}  // namespace cuev::detail
