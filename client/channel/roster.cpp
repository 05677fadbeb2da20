#include "client/channel/roster.hpp"

#include <fmt/format.h>

namespace cuev::detail {

using proto::Health;

// The count is read first, so a consumer that this misses makes the result out of date.
Roster Roster::refreshed(const OpenChannel& channel, const EventHold& ready, Timeout timeout) const {
  const proto::Ring& ring = channel.ring();
  Roster fresh = *this;
  fresh.joins = ring.header().joins;
  fresh.seen.resize(proto::kMaxConsumers);
  for (std::uint32_t consumer = 0; consumer < proto::kMaxConsumers; ++consumer) {
    const std::uint64_t id = ring.occupant(consumer);
    if (std::exchange(fresh.seen[consumer], id) == id) continue;
    const auto first = ring.settle(consumer, id, ready.issued());
    try {
      if (first)
        fresh.readers.push_back(
            std::make_shared<Reader>(channel.open_done(id, ready, timeout), consumer, *first));
    } catch (const NotFound&) {
      continue;  // it has left, and the daemon has given its entry to another
    }
  }
  return fresh;
}

void Roster::catch_up(std::unique_lock<EndLock>& lock, const OpenChannel& channel, const EventHold& ready,
                      Timeout timeout) {
  const Roster known = *this;
  lock.unlock();
  Roster fresh = known.refreshed(channel, ready, timeout);
  lock.lock();
  if (!ready.closed() && joins == known.joins) *this = std::move(fresh);
}

void Roster::close() noexcept {
  for (const auto& reader : readers) reader->done->close();
  readers.clear();
}

void Roster::drop_leavers() {
  std::erase_if(readers, [&](const auto& reader) {
    const Health health = reader->done->health();
    if (health == Health::open) return false;
    last_leaver_died = health != Health::closed;
    last_leaver = reader->done->last_recorder();
    return true;
  });
}

void Roster::throw_deserted(const OpenChannel& channel) const {
  const std::string message = fmt::format(
      "{} has no consumer left: the last{}{}; stop, or call wait_for_consumers", channel.describe(),
      last_leaver.empty() ? "" : fmt::format(", {},", last_leaver), last_leaver_died ? " died" : " closed");
  if (last_leaver_died) throw PeerLost(message);
  throw Closed(message);
}

}  // namespace cuev::detail
