#pragma once

#include <unordered_set>

#include "daemon/registry/client_store.hpp"
#include "daemon/registry/token_store.hpp"

namespace cuev::daemon {

// Which objects make up each queue, who is still expected to use it, and when its memory can go. Items never
// pass through here.
class QueueStore {
 public:
  // For this long after its token, the other side waits for a newcomer and does not report a loss.
  static constexpr std::chrono::seconds kTimeToStart{30};
  // For this long after each token, its sharer still counts as a newcomer.
  static constexpr std::chrono::seconds kTimeToShareMore{3};
  static QueueParts::Newcomer newcomer_at(Clock::time_point now, QueueParts::Newcomer::Sort sort);

  QueueStore(ObjectStore& objects, const ClientStore& clients, const TokenStore& tokens)
      : objects_(objects), clients_(clients), tokens_(tokens) {}

  // Gives a new queue its two events. Throws `LimitExceeded`, having freed the queue, if there is no room.
  void add(Object& queue);

  // Either side may come first, so a limit holds from when anybody states it. Throws `AlreadyExists` if
  // another has been stated.
  static void set_limits(const Object& queue, proto::QueueLimits limits);

  // Keeps the parts until the opening that created `segment.host` has ended and all of the items are taken.
  // Returns the index of its entry.
  std::uint32_t attach(Object& queue, QueueSegment segment);

  // These do nothing for other objects. A holder is a newcomer from its token or its opening until it takes a
  // role, or until shortly after it has handed the queue on.
  void note_shared(const Opening& opening, std::uint64_t token, Clock::time_point now);
  void note_opened(const Opening& opening, std::uint64_t token);
  void note_revoked(Object& queue, std::uint64_t token, proto::Health ending);
  void note_role(Opening& opening, bool consumes);
  void note_leaving(const Opening& opening, Leaving how);

  // For a while, the end of a process with that pid counts as an exit. Pids come back, so not for good.
  static void expect_end_of(Object& queue, std::uint32_t pid, Clock::time_point now);

  [[nodiscard]] bool owns(const Object& event) const { return events_.contains(&event); }
  // Whether it is an event of a queue that has lost a recorder, which no later close hides.
  [[nodiscard]] bool remembers_loss(const Object& event) const {
    return event.ending == proto::Health::lost && owns(event);
  }

  // A named queue is kept for as long as it has items or a holder.
  void keep_only_if_needed(Object& object);

  void tick(Clock::time_point now);

  void forget(const Object& object);
  // For a successor.
  void restore(Object& queue);

 private:
  void mark_exit_if_expected(const Opening& opening);
  void note_no_show(Object& event, proto::Health ending, const proto::ProcessInfo& who);
  void expire_newcomers(Object& queue, Clock::time_point now);
  void end_sides_that_nobody_will_join(const Object& queue);
  void drop_drained_segments(Object& queue);
  void forgive_losses(const QueueParts& parts);
  void write_header(const Object& queue);

  ObjectStore& objects_;
  const ClientStore& clients_;
  const TokenStore& tokens_;
  std::unordered_set<Object*> queues_;
  std::unordered_set<const Object*> events_;
};

}  // namespace cuev::daemon
