#include "client/queue/open_queue.hpp"

#include "client/queue/queue_trimmer.hpp"

namespace cuev::detail {
namespace {

using Side = QueueCore::Side;

Side side_of(QueueCall call) { return call == QueueCall::put ? Side::producer : Side::consumer; }

bool ends_a_wait(QueueCall call, proto::Health fate) {
  return QueueCore::is_failure(fate) || (call == QueueCall::next && fate == proto::Health::closed);
}

}  // namespace

std::shared_ptr<OpenQueue> OpenQueue::make(const OpenResult& opened) {
  try {
    auto queue = std::make_shared<OpenQueue>(opened);
    QueueTrimmer::get().add([weak = std::weak_ptr(queue)](bool is_long_round) {
      const auto strong = weak.lock();
      if (!strong || strong->closed()) return false;
      strong->consumer_.trim();
      if (is_long_round) strong->producer_.trim();
      return true;
    });
    return queue;
  } catch (...) {
    opened.connection.session->send_close(opened.response.id, false);
    throw;
  }
}

QueueConsumer::Item OpenQueue::try_get() {
  core_.join(Side::consumer);
  QueueConsumer::Item item;
  consumer_.try_take(item);
  return item;
}

bool OpenQueue::get(QueueCall call, Backoff backoff, QueueConsumer::Item& item) {
  core_.join(Side::consumer);
  copier_.pace(backoff);
  const auto attempt = [&] {
    const proto::Health fate = core_.fate_of_peers(Side::consumer, call == QueueCall::next);
    const Attempt outcome = consumer_.try_take(item);
    if (outcome != Attempt::must_sleep) return outcome;
    if (QueueCore::is_failure(fate)) core_.throw_peers_lost(Side::consumer, fate);
    if (call == QueueCall::next || backoff.is_endless())
      core_.leave_if_waiting_alone(Side::producer, backoff);
    return ends_a_wait(call, fate) ? Attempt::over : outcome;
  };
  return core_.retry(Side::consumer, backoff, std::ref(attempt));
}

void OpenQueue::finish() {
  require_open();
  core_.join(Side::producer);  // or consumers would still wait for a first producer
  core_.leave(Side::producer);
}

OpenQueue::Outlook OpenQueue::foresee(QueueCall call, bool may_wait) {
  const proto::Health fate = core_.fate_of_peers(side_of(call), call == QueueCall::next);
  const auto attempt = call == QueueCall::put ? producer_.foresee_put() : consumer_.foresee_take(may_wait);
  const bool is_explained =
      attempt == Attempt::must_sleep || (call == QueueCall::put && attempt != Attempt::over);
  return {attempt, is_explained ? fate : proto::Health::open};
}

std::optional<WaitDependency> OpenQueue::dependency(QueueCall call, bool may_wait) {
  try {
    const auto [attempt, fate] = foresee(call, may_wait);
    if (!attempt) return WaitDependency{};
    if (attempt == Attempt::over || ends_a_wait(call, fate)) return std::nullopt;
    return core_.dependency(side_of(call), *attempt);
  } catch (const Closed&) {
    return std::nullopt;
  }
}

void OpenQueue::check_peers(QueueCall call) {
  const proto::Health fate = foresee(call, true).fate;
  if (QueueCore::is_failure(fate)) core_.throw_peers_lost(side_of(call), fate);
}

void OpenQueue::close(std::optional<std::string_view> cause) noexcept {
  if (!mark_closed()) return;
  try {
    core_.close(cause);
    producer_.close();
    consumer_.close();
  } catch (const std::exception&) {
    return;  // out of memory: everything goes back when this process ends
  }
}

}  // namespace cuev::detail
