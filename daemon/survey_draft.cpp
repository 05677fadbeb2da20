#include "daemon/survey_draft.hpp"

#include <unordered_set>

namespace cuev::daemon {

using proto::Kind;
using proto::Survey;

Survey SurveyDraft::finish() && {
  std::unordered_set<std::uint64_t> whole_channels;
  for (const Survey::Object& row : survey.objects) {
    const auto part = parts.find(row.id);
    if (part != parts.end() && part->second.is_ready) whole_channels.insert(part->second.channel);
  }
  std::unordered_set<std::uint64_t> left_out;
  for (Survey::Object& row : survey.objects) {
    if (row.kind == Kind::channel && !whole_channels.contains(row.id)) left_out.insert(row.id);
    if (const auto part = parts.find(row.id);
        part != parts.end() && whole_channels.contains(part->second.channel)) {
      row.channel = part->second.channel;
      row.is_ready = part->second.is_ready;
    }
    for (Survey::Gpu& gpu : survey.gpus) {
      if (row.gpu != gpu.uuid) continue;
      gpu.ipc_events += row.kind == Kind::ipc ? 1 : 0;
      gpu.buffer_bytes += row.bytes;
    }
  }
  std::erase_if(survey.objects, [&](const Survey::Object& row) { return left_out.contains(row.id); });
  std::erase_if(survey.holds, [&](const Survey::Hold& row) { return left_out.contains(row.object); });
  for (auto& [id, client] : clients) survey.clients.push_back(std::move(client));
  return std::move(survey);
}

}  // namespace cuev::daemon
