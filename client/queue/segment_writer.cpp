#include "client/queue/segment_writer.hpp"

#include <cstring>

#include "client/connection/create_on_gpu.hpp"
#include "proto/liveness.hpp"

namespace cuev::detail {
namespace {

OpenResult create_for_segment(const QueueCore& core, const proto::Create& create) {
  const Connection& connection = core.queue().connection();
  return {connection, create_on_any_gpu(*connection.session, create, connection.endpoint->timeout)};
}

}  // namespace

SegmentWriter::SegmentWriter(QueueCore& core, SegmentSize size, std::string gpu, EventKind kind)
    : core_(core),
      size_(size),
      gpu_uuid_(std::move(gpu)),
      host_(create_for_segment(core, {.kind = proto::Kind::buffer,
                                      .bytes = size.ring_offset() + size.host,
                                      .for_kept = core.is_kept()})),
      host_data_(host_.map()),
      nodes_(reinterpret_cast<proto::Node*>(host_data_ + sizeof(proto::SegmentHeader))) {
  Session& session = core.queue().session();
  auto& header = *reinterpret_cast<proto::SegmentHeader*>(host_data_);
  header.nodes = size.nodes;
  header.producer = session.client_id();
  proto::AttachSegment attach{.queue = core.queue().id(), .host = host_->id()};
  if (!gpu_uuid_.empty()) {
    gpu_.emplace(
        create_for_segment(core, {.kind = proto::Kind::buffer, .gpu = gpu_uuid_, .bytes = size.gpu}));
    gpu_data_ = gpu_->map();
    const proto::Create event = kind == EventKind::ipc
                                    ? proto::Create{.kind = proto::Kind::ipc, .gpu = gpu_uuid_}
                                    : proto::Create{.kind = proto::Kind::counter};
    filled_.emplace(OpenEvent::make(create_for_segment(core, event), core.wording()));
    header.gpu_buffer = (*gpu_)->object();
    header.filled = (*filled_)->ref();
    attach.gpu = (*gpu_)->id();
    attach.filled = (*filled_)->id();
  }
  index_ = session.call(attach, core.queue().connection().endpoint->timeout).index % proto::kMaxSegments;
  published_ = reclaimed_ = core.state().entry(index_).published;
}

bool SegmentWriter::is_released(std::uint64_t count, bool thorough) const {
  const proto::Node& node = node_of(count);
  const std::uint64_t state = node.state.load();
  const std::uint64_t value = proto::Node::value_in(state);
  const Session& session = core_.queue().session();
  switch (proto::Node::stage_in(state)) {
    case proto::Node::Stage::free:
      return true;
    case proto::Node::Stage::reading:
      return CompletionMark{value, node.read_word}.is_reached(session.table());
    case proto::Node::Stage::claimed:
      if (!thorough || proto::process_is_alive(session.table_fd(), value)) return false;
      core_.state().count_as_taken(index_, count);
      return true;
    default:
      return false;
  }
}

void SegmentWriter::reclaim(bool thorough) {
  for (; reclaimed_ != published_ && is_released(reclaimed_, thorough); ++reclaimed_) {
    host_ring_.free_up_to(node_of(reclaimed_).host_end);
    gpu_ring_.free_up_to(node_of(reclaimed_).gpu_end);
  }
  if (reclaimed_ != published_) return;
  host_ring_.free_all();
  // The copy for a put that then failed may still be queued.
  if (!has_pending_copy()) gpu_ring_.free_all();
}

bool SegmentWriter::has_room_for(SegmentSize item) const {
  return used().nodes < size_.nodes && host_ring_.find(item.host) && gpu_ring_.find(item.gpu);
}

void SegmentWriter::write(std::span<const QueuePart> parts, SegmentSize item, CUstream stream) {
  proto::Node& node = node_of(published_);
  const std::uint64_t start = *host_ring_.find(item.host);
  node.host_end = start + item.host;
  node.records = size_.ring_offset() + host_ring_.offset_of(start);
  node.parts = parts.size();
  auto* records = reinterpret_cast<proto::PartRecord*>(host_data_ + node.records);
  std::uint64_t offset = node.records + size_of_records(parts.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].on_gpu) continue;
    records[i] = {offset, parts[i].size, 0};
    if (parts[i].size != 0) std::memcpy(host_data_ + offset, parts[i].data, parts[i].size);
    offset += size_of_part(parts[i]);
  }
  if (item.gpu == 0) return;
  const std::uint64_t gpu_start = *gpu_ring_.find(item.gpu);
  node.ticket.store(write_to_gpu(parts, records, gpu_ring_.offset_of(gpu_start), stream),
                    std::memory_order_relaxed);
  node.gpu_end = gpu_start + item.gpu;
  gpu_ring_.take_up_to(node.gpu_end);
}

// Returns the ticket that follows the copies.
std::uint64_t SegmentWriter::write_to_gpu(std::span<const QueuePart> parts, proto::PartRecord* records,
                                          std::uint64_t offset, CUstream stream) {
  EventRecorder& recorder = (*filled_)->recorder();
  const StreamScope scope(**filled_, stream);
  is_spoiled_ = true;  // until a ticket covers them
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].on_gpu) continue;
    records[i] = {offset, parts[i].size, 1};
    if (parts[i].size != 0) {
      driver::cuda().copy(reinterpret_cast<CUdeviceptr>(gpu_data_ + offset),
                          reinterpret_cast<CUdeviceptr>(parts[i].data), parts[i].size, stream);
    }
    offset += size_of_part(parts[i]);
  }
  const std::uint64_t ticket = recorder.record(stream, Backoff({}, WaitPolicy::sleep));
  is_spoiled_ = false;
  return ticket;
}

bool SegmentWriter::try_publish(std::uint64_t& known_taken) {
  proto::Node& node = node_of(published_);
  if (!core_.state().try_publish(index_, node, known_taken)) return false;
  ++published_;
  host_ring_.take_up_to(node.host_end);
  const SegmentSize now = used();
  peak_ = {std::max(peak_.nodes, now.nodes), std::max(peak_.host, now.host), std::max(peak_.gpu, now.gpu)};
  return true;
}

}  // namespace cuev::detail
