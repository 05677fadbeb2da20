#include "client/queue/queue_producer.hpp"

#include "support/format.hpp"

namespace cuev::detail {
namespace {

using namespace std::chrono_literals;
using support::Clock;

// For a queue that has no other limit.
constexpr std::uint64_t kDefaultMaxBytes = std::uint64_t{8} << 30;
// After the limit, or the GPU, has had no room for another segment.
constexpr auto kPauseInGrowth = 20ms;
// For a consumer that is copying an item out, which is quicker than making a segment.
constexpr auto kTimeToRelease = 100ms;

}  // namespace

// Takes an idle segment for that GPU, if there is one, and gives back whichever the put ends with.
class QueueProducer::Loan {
 public:
  Loan(QueueProducer& producer, const std::string& gpu) : producer_(producer) {
    const std::lock_guard lock(producer.mutex_);
    auto& idle = producer.idle_;
    const auto found =
        std::find_if(idle.rbegin(), idle.rend(), [&](const Segment& each) { return each->gpu() == gpu; });
    if (found == idle.rend()) return;
    segment = std::move(*found);
    idle.erase(std::prev(found.base()));
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    const std::lock_guard lock(producer_.mutex_);
    if (segment && !producer_.core_.queue().closed()) producer_.idle_.push_back(std::move(segment));
  }

  Segment segment;

 private:
  QueueProducer& producer_;
};

bool QueueProducer::put(std::span<const QueuePart> parts, CUstream stream, Backoff backoff,
                        bool reports_loss) {
  constexpr auto side = QueueCore::Side::producer;
  const SegmentSize item = size_of_item(parts);
  core_.queue().require_open();
  const std::string gpu = item.gpu != 0 ? StreamScope(core_.event_of(side), stream).mapping().gpu() : "";
  core_.join(side);
  Loan loan(*this, gpu);
  bool is_written = false;
  std::uint64_t known_taken = known_taken_.load(std::memory_order_relaxed);

  const auto try_put = [&] {
    if (!is_written) {
      if (core_.state().is_full(known_taken)) return Attempt::must_sleep;
      if (!make_room(loan.segment, item, gpu, backoff)) return Attempt::must_poll;
      loan.segment->write(parts, item, stream);
      is_written = true;
    }
    return loan.segment->try_publish(known_taken) ? Attempt::over : Attempt::must_sleep;
  };
  const auto attempt = [&] {
    const proto::Health fate = core_.fate_of_peers(side);
    const Attempt outcome = try_put();
    if (outcome != Attempt::over && reports_loss && QueueCore::is_failure(fate))
      core_.throw_peers_lost(side, fate);
    if (outcome != Attempt::over && backoff.is_endless())
      core_.leave_if_waiting_alone(QueueCore::Side::consumer, backoff);
    return outcome;
  };
  if (!core_.retry(side, backoff, std::ref(attempt))) return false;
  core_.event_of(QueueCore::Side::consumer).state().notify();
  known_taken_.store(known_taken, std::memory_order_relaxed);
  if (item.gpu != 0) {
    const std::lock_guard lock(mutex_);
    const CompletionMark end = loan.segment->end_of_copies();
    std::erase_if(copies_, [&](const CompletionMark& earlier) {
      return earlier.slot == end.slot || earlier.is_reached(core_.queue().session().table());
    });
    copies_.push_back(end);
  }
  return true;
}

// A producer whose items have all been taken may always put one more. So no limit is too small for an item,
// and neither another producer nor a stopped consumer can shut this one out.
bool QueueProducer::make_room(Segment& segment, SegmentSize item, const std::string& gpu,
                              const Backoff& backoff) {
  if (segment && segment->is_spoiled()) segment.reset();
  for (const bool thorough : {false, true}) {
    if (!segment) break;
    segment->reclaim(thorough);
    if (segment->has_room_for(item)) return true;
  }
  retire(nullptr);
  const SegmentSize used = segment ? segment->used() : SegmentSize{};
  const bool is_patient = backoff.waited() < kTimeToRelease && backoff.timeout() > kTimeToRelease;
  const bool may_wait = used.nodes != 0 && (is_patient || segment->has_untaken_items());
  if (may_wait && Clock::now() < next_try_to_grow_.load()) return false;

  const proto::QueueHeader& header = core_.state().header();
  const std::uint64_t limit = header.max_bytes != 0   ? header.max_bytes.load()
                              : header.max_items != 0 ? UINT64_MAX
                                                      : kDefaultMaxBytes;
  const std::uint64_t left = limit - std::min(header.segment_bytes.load(), limit);
  auto size = next_segment_size(segment ? segment->size() : SegmentSize{}, used, item, left);
  if (!size && !may_wait) size = next_segment_size({}, {}, item, UINT64_MAX);
  try {
    if (size) {
      retire(std::exchange(segment, std::make_unique<SegmentWriter>(
                                        core_, *size, gpu,
                                        header.uses_ipc_events != 0 ? EventKind::ipc : EventKind::counter)));
      return true;
    }
  } catch (const LimitExceeded&) {
    if (used.nodes == 0) rethrow_with("cannot put an item into " + core_.queue().describe());
  }
  next_try_to_grow_ = Clock::now() + kPauseInGrowth;
  return false;
}

// Also lets go of the earlier ones that are ready for that.
void QueueProducer::retire(Segment segment) {
  std::vector<Segment> ready;
  const std::lock_guard lock(mutex_);
  if (segment) retired_.push_back(std::move(segment));
  for (Segment& each : retired_) {
    if (!each->has_pending_copy() || core_.queue().closed()) ready.push_back(std::move(each));
  }
  std::erase(retired_, nullptr);
}

// Only a put can tell whether its item fits the memory, so after one that found none, this pauses.
Attempt QueueProducer::foresee_put() {
  std::uint64_t known_taken = known_taken_.load(std::memory_order_relaxed);
  if (core_.state().is_full(known_taken)) return Attempt::must_sleep;
  return Clock::now() < next_try_to_grow_.load() ? Attempt::must_poll : Attempt::over;
}

void QueueProducer::flush(Backoff backoff) {
  std::unique_lock lock(mutex_);
  const auto copies = copies_;
  lock.unlock();
  for (const CompletionMark& end : copies) {
    for (; !end.is_reached(core_.queue().session().table()); backoff.nap()) {
      if (backoff.advance()) continue;
      throw TimeoutError(support::format(
          "timed out waiting for a stream to copy an item into {}; allow longer", core_.queue().describe()));
    }
  }
}

// One small segment stays, so that a quiet producer's next put is quick.
void QueueProducer::trim() {
  std::unique_lock lock(mutex_);
  for (Segment& segment : idle_) {
    const SegmentSize peak = segment->take_peak();
    const bool is_spare = peak.nodes == 0 && &segment != &idle_.back();
    if (is_spare || is_oversized(segment->size(), peak)) retired_.push_back(std::move(segment));
  }
  std::erase(idle_, nullptr);
  lock.unlock();
  retire(nullptr);
}

void QueueProducer::close() noexcept {
  const std::lock_guard lock(mutex_);
  idle_.clear();
  retired_.clear();
}

}  // namespace cuev::detail
