#include "client/channel/channel_core.hpp"

#include "client/base/warnings.hpp"
#include "client/event/core/event_ended.hpp"
#include "client/event/host_wait.hpp"
#include "client/event/monitor/broken_wait_monitor.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {

using proto::Health;

namespace {

proto::Ring map_ring(const OpenResult& opened) {
  const auto& details = opened.details<proto::ChannelDetails>();
  if (details.control_bytes < details.shape.control_bytes()) {
    throw InvalidArgument(
        support::format("the daemon at {} is too old for this release's channels; restart it",
                        support::quote(opened.connection.session->socket())));
  }
  return {opened.response.fd.get(), details.shape};
}

}  // namespace

ChannelCore::ChannelCore(const OpenResult& opened, const std::shared_ptr<const SharedBuffer>& buffer)
    : connection_(opened.connection),
      opening_(opened.response.id),
      object_(opened.response.object.id),
      name_(opened.response.object.name),
      ready_id_(opened.details<proto::ChannelDetails>().ready),
      ring_(map_ring(opened)),
      stride_(ring_.shape().slot_stride()),
      shared_buffer_(buffer),
      buffer_(buffer.get()),
      host_memory_(buffer->device() ? nullptr : static_cast<const std::byte*>(buffer->data())),
      is_early_(opened.details<proto::ChannelDetails>().is_early) {
  ++ring_.header().openings;
}

void ChannelCore::leave() const noexcept {
  stop_being_early();
  try {
    connection_.session->send_close(opening_, false);
    proto::RingHeader& header = ring_.header();
    // Nobody else could have opened one that has neither a name nor a token.
    if (--header.openings != 0 || ring_.shape().latest || name_.starts_with("unnamed/")) return;
    if (const std::uint64_t received = ring_.furthest_received(); received < header.last_ticket) {
      warn(support::format(
          "{} has gone with {} message(s) that nobody received; to keep them, have the producer "
          "call wait_for_delivery, or create it with keep",
          describe(), header.last_ticket - received));
    }
  } catch (const std::exception&) {
    return;  // out of memory: the daemon takes the opening back when this process ends
  }
}

void ChannelCore::stop_being_early() const {
  if (is_early_.exchange(false)) ++ring_.header().arrived;
}

void ChannelCore::describe_as(std::string_view role, std::string_view awaited) const {
  if (inherited()) return;
  if (!is_described_.exchange(true)) ++ring_.header().openings;  // the library answers for its messages
  const proto::DescribeRole request{channel_id(), std::string(role.substr(0, proto::kLongestDescription)),
                                    std::string(awaited.substr(0, proto::kLongestDescription))};
  if (wording_->set_description(request.role, request.awaited)) connection_.session->post(request);
}

std::shared_ptr<OpenEvent> ChannelCore::open_done(std::uint64_t id, const OpenEvent& ready,
                                                  Timeout timeout) const {
  return ready.is_ipc() ? OpenEvent::open(connection_, id, timeout, wording_)
                        : OpenEvent::open_to_wait(connection_, id, name_ + "#done", timeout, wording_);
}

template <class Join>
Response<typename Join::Answer> ChannelCore::join(const Join& request, const char* role) const {
  try {
    return connection_.session->call(request, connection_.endpoint->timeout);
  } catch (const Error&) {
    rethrow_with(support::format("cannot become {} of {}", role, describe()));
  }
}

Response<proto::JoinedAsProducer> ChannelCore::join_as_producer() const {
  return join(proto::JoinAsProducer{.channel = channel_id(), .has_cursors = true, .recorder = true},
              "the producer");
}

// `done` is a counter on any channel, so that a consumer's death never leaves the producer's stream stuck.
Response<proto::JoinedAsConsumer> ChannelCore::join_as_consumer() const {
  const proto::Create done{.kind = proto::Kind::counter, .recorder = true};
  return join(proto::JoinAsConsumer{.channel = channel_id(), .has_cursors = true, .done = done},
              "a consumer");
}

void ChannelCore::throw_inherited(const char* role) const {
  throw Closed(support::format(
      "the {} of {} came through a fork, and stays with the parent; get one from the channel instead", role,
      describe()));
}

void ChannelCore::throw_daemon_lost(const char* missing) const {
  throw DaemonLost(support::format(
      "{} still lacks {}, and nobody can join it since its daemon at {} has gone; create a new channel",
      describe(), missing, support::quote(connection_.session->socket())));
}

void ChannelCore::throw_ended(const OpenEvent& ready, std::uint64_t ticket, Health health) const {
  if (health == Health::orphaned) throw_daemon_lost("a producer");
  if (!has_seen_end_.exchange(true)) connection_.session->post(proto::ReportEndSeen{channel_id()});
  if (health == Health::broken || ring_.header().finished == 0)
    throw wording_->peer_lost(ready, ticket, health);
  throw EndOfStream(
      support::format("{} has ended: its producer closed it before message {}", describe(), ticket));
}

void ChannelCore::synchronize(OpenEvent& ready, std::uint64_t ticket, Timeout timeout) const {
  try {
    synchronize_ticket(ready, ticket, {timeout, WaitPolicy::sleep});
  } catch (const Error& error) {
    const auto* lost = dynamic_cast<const EventEnded*>(&error);
    if (lost != nullptr && lost->event != ready.event_id()) throw;
    const proto::Progress progress = ready.observe();
    if (progress.completed >= ticket) return;
    if (progress.health == Health::open) throw;
    public_call([&] { throw_ended(ready, ticket, progress.health); });
  }
}

}  // namespace cuev::detail
