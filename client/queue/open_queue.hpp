#pragma once

#include "client/queue/item_copier.hpp"
#include "client/queue/queue_consumer.hpp"
#include "client/queue/queue_producer.hpp"

namespace cuev::detail {

// What a `Queue` points to: its parts, how they close, and when a wait for an item ends without one.
class OpenQueue : public OpenObject, public std::enable_shared_from_this<OpenQueue> {
 public:
  static std::shared_ptr<OpenQueue> make(const OpenResult& opened);
  explicit OpenQueue(const OpenResult& opened) : OpenObject(opened), core_(*this, opened) {}

  [[nodiscard]] QueueCore& core() { return core_; }
  [[nodiscard]] const QueueCore& core() const { return core_; }
  [[nodiscard]] QueueProducer& producer() { return producer_; }
  [[nodiscard]] QueueConsumer& consumer() { return consumer_; }
  [[nodiscard]] ItemCopier& copier() { return copier_; }

  // Null if there is none now.
  QueueConsumer::Item try_get();
  // Returns false if the time is up. For `next`, it leaves `item` null at the end.
  bool get(QueueCall call, Backoff backoff, QueueConsumer::Item& item);
  void finish();

  // What holds up that call; none if it would not wait. `check_peers` throws what it would for lost peers.
  [[nodiscard]] std::optional<WaitDependency> dependency(QueueCall call, bool may_wait);
  void check_peers(QueueCall call);

  void close(std::optional<std::string_view> cause = {}) noexcept;
  void close_inherited() noexcept { mark_closed(); }

 private:
  struct Outlook {
    std::optional<Attempt> attempt;
    proto::Health fate;
  };

  [[nodiscard]] Outlook foresee(QueueCall call, bool may_wait);

  QueueCore core_;
  QueueProducer producer_{core_};
  QueueConsumer consumer_{core_};
  ItemCopier copier_{core_};
};

}  // namespace cuev::detail
