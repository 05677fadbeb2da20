#include "tests/chaos/queue_actor.hpp"

#include <map>
#include <thread>

#include "support/deadline.hpp"
#include "tests/chaos/actor_stream.hpp"
#include "tests/chaos/queue_item.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

class QueueActor {
 public:
  QueueActor(const QueueStage& stage, std::size_t part, std::uint64_t seed);

  [[noreturn]] void produce();
  void consume();

 private:
  std::uint64_t put_one(PartBytes& staging);
  void take_some();
  void take_until_peer_lost();
  ItemLabel note_arrival(const QueueItem& item);
  void check_and_release(QueueItem item, const ItemLabel& label);
  void check_bytes(const void* data, std::size_t size, std::uint64_t id, ItemPart part);

  QueueBoard& board_;
  std::size_t part_;
  std::uint64_t seed_;
  std::mt19937_64 random_;
  ActorStream stream_;
  Client client_;
  Queue queue_;
  support::Shared<PartBytes> scratch_;
  support::Shared<std::array<PartBytes, kQueueBatch>> staging_;
  std::optional<driver::HostRegistration> pinned_staging_;
  std::optional<SharedBuffer> gpu_buffer_;
  std::map<std::uint64_t, std::uint64_t> last_id_from_;
};

QueueActor::QueueActor(const QueueStage& stage, std::size_t part, std::uint64_t seed)
    : board_(stage.board),
      part_(part),
      seed_(seed),
      random_(seed),
      stream_(stage.stage),
      client_(Client::connect({.socket = stage.stage.socket})),
      queue_(client_.create_queue(
          support::format("queue/{}", stage.max_items),
          {.max_items = stage.max_items,
           .kind = stage.stage.mode == Mode::ipc ? EventKind::ipc : EventKind::counter})) {
  if (stage.stage.mode == Mode::host) return;
  pinned_staging_.emplace(&*staging_, sizeof *staging_);
  gpu_buffer_ = client_.create_buffer({}, kLargestPart, Device::current());
  static_cast<void>(gpu_buffer_->data());  // mapped now, so that it is not taken for a segment
}

// Each item's GPU data overwrites the last one's at once, and arrives after its put has returned.
std::uint64_t QueueActor::put_one(PartBytes& staging) {
  const bool has_gpu_part = gpu_buffer_ && random_() % 4 != 0;
  const ItemLabel label{board_.ledger.begin_item(), seed_, random_part_size(random_),
                        has_gpu_part ? 1 + random_part_size(random_) : 0};
  fill_part({scratch_->data(), label.host_bytes}, label.id, kHostPart);
  std::vector<QueuePart> parts{{&label, sizeof label}, {scratch_->data(), label.host_bytes}};
  if (has_gpu_part) {
    fill_part({staging.data(), label.gpu_bytes}, label.id, kGpuPart);
    stream_.dawdle();
    stream_.on_gpu().upload(gpu_buffer_->data(), staging.data(), label.gpu_bytes);
    parts.push_back({gpu_buffer_->data(), label.gpu_bytes, true});
  }
  queue_.put(parts, has_gpu_part ? Stream(stream_.on_gpu().get()) : Stream());
  return label.id;
}

void QueueActor::produce() {
  // On the host, more items than a new segment has nodes.
  const std::size_t longest_backlog = gpu_buffer_ ? 32 : 2000;
  for (;;) {
    std::vector<std::uint64_t> ids(gpu_buffer_ ? 1 + random_() % kQueueBatch : 1);
    for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = put_one(staging_->at(i));
    const std::size_t size = queue_.size();
    require(queue_.max_items() == 0 || size <= queue_.max_items(), "{} holds {} items", queue_.name(), size);
    if (gpu_buffer_) queue_.flush();
    for (const std::uint64_t id : ids) board_.ledger.note_sent(id);
    board_.newest.at(part_) = ids.back();
    // TSan cannot tell from the flush that the staging memory is free, since the stream has another mapping.
    if (gpu_buffer_) stream_.finish([] { return false; });
    while (queue_.size() > longest_backlog) std::this_thread::sleep_for(200us);
  }
}

ItemLabel QueueActor::note_arrival(const QueueItem& item) {
  require(item.parts() > kHostPart && item.part(kLabelPart).size == sizeof(ItemLabel),
          "an item has no label");
  const ItemLabel label = *static_cast<const ItemLabel*>(item.part(kLabelPart).data);
  board_.ledger.note_taken(label.id);
  const std::uint64_t previous = std::exchange(last_id_from_[label.producer], label.id);
  require(previous < label.id, "item {} came after item {} of the same producer", label.id, previous);
  return label;
}

void QueueActor::check_bytes(const void* data, std::size_t size, std::uint64_t id, ItemPart part) {
  fill_part({scratch_->data(), size}, id, part);
  require(std::memcmp(data, scratch_->data(), size) == 0, "item {} has wrong {} data", id,
          part == kGpuPart ? "GPU" : "host");
}

// The release comes while the copy is still queued, so the producer must wait for the stream too.
void QueueActor::check_and_release(QueueItem item, const ItemLabel& label) {
  const std::size_t gpu_bytes = item.parts() > kGpuPart ? item.part(kGpuPart).size : 0;
  require(item.part(kHostPart).size == label.host_bytes && gpu_bytes == label.gpu_bytes,
          "item {} has parts of the wrong size", label.id);
  check_bytes(item.part(kHostPart).data, label.host_bytes, label.id, kHostPart);
  if (gpu_bytes == 0) return;
  const driver::WorkStream& stream = stream_.on_gpu();
  if (random_() % 2 == 0) stream_.dawdle();
  item.copy(std::array{QueueTarget{kGpuPart, gpu_buffer_->data(), true}}, stream.get());
  item.release(host);
  stream.download(staging_->front().data(), gpu_buffer_->data(), gpu_bytes);
  stream_.finish([] { return false; });
  check_bytes(staging_->front().data(), gpu_bytes, label.id, kGpuPart);
}

void QueueActor::take_some() {
  const std::size_t most = 1 + random_() % kQueueBatch;
  board_.taking.at(part_) = most;
  std::vector<QueueItem> items = queue_.get_many(most);
  std::vector<ItemLabel> labels(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) labels[i] = note_arrival(items[i]);
  board_.taking.at(part_) = 0;
  for (std::size_t i = 0; i < items.size(); ++i) check_and_release(std::move(items[i]), labels[i]);
  board_.checked += labels.size();
  board_.newest.at(part_) = labels.back().id;
}

void QueueActor::take_until_peer_lost() {
  try {
    for (;;) take_some();
  } catch (const PeerLost&) {
    require(board_.no_producer_is_spared != 0, "{} gave PeerLost while a producer lived", queue_.name());
    require(queue_.size() == 0, "{} gave PeerLost before its last item", queue_.name());
  }
}

// The memory must go back while the queue is still open.
void QueueActor::consume() {
  const std::size_t files_with_no_segment = shared_files().size();
  take_until_peer_lost();
  for (const support::Deadline patience(20s); queue_.memory_bytes() != 0; std::this_thread::sleep_for(1ms))
    require(!patience.passed(), "{} is empty, and keeps {} bytes", queue_.name(), queue_.memory_bytes());
  expect_no_leak(files_with_no_segment);
}

}  // namespace

int play_queue(const QueueStage& stage, std::size_t part, std::uint64_t seed) {
  if (part < kQueueProducers) QueueActor(stage, part, seed).produce();
  QueueActor(stage, part, seed).consume();
  expect_no_leak();
  return 0;
}

}  // namespace cuev::chaos
