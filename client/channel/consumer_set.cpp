#include "client/channel/consumer_set.hpp"

#include "client/event/core/event_errors.hpp"
#include "support/format.hpp"

namespace cuev::detail {

using proto::Health;

// The count is read first, so a consumer that this misses makes the result out of date.
ConsumerSet ConsumerSet::refreshed(const ChannelCore& channel, const OpenEvent& ready,
                                   Timeout timeout) const {
  const proto::Ring& ring = channel.ring();
  ConsumerSet fresh = *this;
  fresh.joins = ring.header().joins;
  fresh.seen.resize(proto::kMaxConsumers);
  for (std::uint32_t consumer = 0; consumer < proto::kMaxConsumers; ++consumer) {
    const std::uint64_t id = ring.occupant(consumer);
    if (std::exchange(fresh.seen[consumer], id) == id) continue;
    const auto first = ring.settle(consumer, id, ready.issued());
    try {
      if (first)
        fresh.members.push_back(
            std::make_shared<KnownConsumer>(channel.open_done(id, ready, timeout), consumer, *first));
    } catch (const NotFound&) {
      continue;  // it has left, and the daemon has given its entry to another
    }
  }
  return fresh;
}

void ConsumerSet::refresh(std::unique_lock<EndLock>& lock, const ChannelCore& channel, const OpenEvent& ready,
                          Timeout timeout) {
  const ConsumerSet known = *this;
  lock.unlock();
  ConsumerSet fresh = known.refreshed(channel, ready, timeout);
  lock.lock();
  if (!ready.closed() && joins == known.joins) *this = std::move(fresh);
}

void ConsumerSet::close() noexcept {
  for (const auto& consumer : members) consumer->done->close();
  members.clear();
}

void ConsumerSet::drop_departed() {
  std::erase_if(members, [&](const auto& consumer) {
    const Health health = consumer->done->health();
    if (health == Health::open) return false;
    last_departed_died = health != Health::closed;
    last_departed = last_recorder(*consumer->done);
    return true;
  });
}

void ConsumerSet::throw_none_left(const ChannelCore& channel) const {
  const std::string message = support::format(
      "{} has no consumer left: the last{}{}; stop, or call wait_for_consumers", channel.describe(),
      last_departed.empty() ? "" : support::format(", {},", last_departed),
      last_departed_died ? " died" : " closed");
  if (last_departed_died) throw PeerLost(message);
  throw Closed(message);
}

}  // namespace cuev::detail
