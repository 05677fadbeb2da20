#include "daemon/snapshot_draft.hpp"

#include <algorithm>
#include <unordered_set>

#include "daemon/exporter.hpp"

namespace cuev::daemon {

using proto::Kind;
using proto::Snapshot;

Snapshot SnapshotDraft::finish() && {
  std::unordered_set<std::uint64_t> whole_channels;
  for (const Snapshot::Object& row : snapshot.objects) {
    const auto part = parts.find(row.id);
    if (part != parts.end() && part->second.is_ready) whole_channels.insert(part->second.channel);
  }
  std::unordered_set<std::uint64_t> left_out;
  for (Snapshot::Object& row : snapshot.objects) {
    if (row.kind == Kind::channel && !whole_channels.contains(row.id)) left_out.insert(row.id);
    if (const auto part = parts.find(row.id);
        part != parts.end() && whole_channels.contains(part->second.channel)) {
      row.channel = part->second.channel;
      row.is_ready = part->second.is_ready;
    }
    if (row.gpu.empty()) continue;
    // Its maker may have gone.
    auto gpu = std::ranges::find(snapshot.gpus, row.gpu, &Snapshot::Gpu::uuid);
    if (gpu == snapshot.gpus.end())
      gpu = snapshot.gpus.insert(gpu, {.uuid = row.gpu, .ipc_limit = Exporter::kMaxEvents});
    gpu->ipc_events += row.kind == Kind::ipc ? 1 : 0;
    gpu->buffer_bytes += row.bytes;
  }
  std::erase_if(snapshot.objects, [&](const Snapshot::Object& row) { return left_out.contains(row.id); });
  std::erase_if(snapshot.holds, [&](const Snapshot::Hold& row) { return left_out.contains(row.object); });
  for (auto& [id, client] : clients) snapshot.clients.push_back(std::move(client));
  return std::move(snapshot);
}

}  // namespace cuev::daemon
