#include "client/queue/segment_reader.hpp"

#include "proto/liveness.hpp"
#include "support/format.hpp"

namespace cuev::detail {
namespace {

OpenResult open_for_segment(const QueueCore& core, std::uint64_t buffer) {
  return core.request(
      proto::OpenById{.kind = proto::Kind::buffer, .table = core.queue().table_id(), .object = buffer});
}

}  // namespace

SegmentReader::SegmentReader(const QueueCore& core, std::uint64_t buffer)
    : session_(core.queue().connection().session),
      host_(open_for_segment(core, buffer)),
      host_data_(host_.map()),
      header_(*reinterpret_cast<const proto::SegmentHeader*>(host_data_)),
      nodes_(reinterpret_cast<proto::Node*>(host_data_ + sizeof(header_)), header_.nodes) {
  if (header_.gpu_buffer != 0) gpu_.emplace(open_for_segment(core, header_.gpu_buffer));
}

// With no daemon, nobody breaks a dead producer's event.
SegmentReader::Data SegmentReader::data_of(const proto::Node& node) const {
  if (!gpu_) return Data::complete;
  const bool is_orphan = session_->lost() && !proto::process_is_alive(session_->table_fd(), producer());
  const auto [completed, health] = proto::EventState(session_->table(), header_.filled).observe();
  if (completed >= node.ticket.load(std::memory_order_relaxed)) return Data::complete;
  return health == proto::Health::broken || is_orphan ? Data::lost : Data::pending;
}

QueuePart SegmentReader::part(const proto::Node& node, std::size_t index) const {
  if (index >= node.parts)
    throw InvalidArgument(support::format("the item has {} part(s), and so no part {}", node.parts, index));
  const auto& record = reinterpret_cast<const proto::PartRecord*>(host_data_ + node.records)[index];
  return {(record.on_gpu != 0 ? gpu_data_.load() : host_data_) + record.offset, record.size,
          record.on_gpu != 0};
}

ClaimedItem::~ClaimedItem() {
  using proto::Node;
  if (end_of_reads) node.read_word.store(end_of_reads->word, std::memory_order_relaxed);
  node.state.store(end_of_reads ? Node::state_of(Node::Stage::reading, end_of_reads->slot)
                                : Node::state_of(Node::Stage::free, 0),
                   std::memory_order_release);
}

}  // namespace cuev::detail
