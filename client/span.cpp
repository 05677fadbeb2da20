#include "client/span.hpp"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include "client/process.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

// Null unless a profiler has injected itself, so that no range's text is made for nobody.
nvtxDomainHandle_t domain() {
  static nvtxDomainHandle_t made = nvtxDomainCreateA("cuev");
  return made;
}

std::uint64_t now() { return static_cast<std::uint64_t>(support::Clock::now().time_since_epoch().count()); }

}  // namespace

Audience::Audience(std::uint64_t table_id, std::uint64_t object_id, const std::string& event_name)
    : timeline(Process::get().timeline()),
      has_profiler(domain() != nullptr),
      present(timeline != nullptr || has_profiler),
      table(table_id),
      object(object_id),
      name(event_name) {
  if (timeline != nullptr) timeline->write({.type = "event", .name = name, .table = table, .object = object});
}

void Span::begin(const char* action, std::uint64_t ticket) {
  const bool in_loop = kind_ == Kind::wait_in_loop;
  if (Timeline* timeline = audience_.timeline) {
    id_ = timeline->next_span();
    timeline->write({.type = "begin",
                     .table = audience_.table,
                     .object = audience_.object,
                     .span = id_,
                     .ns = now(),
                     .ticket = ticket,
                     .thread = in_loop ? 0 : static_cast<std::uint32_t>(::gettid()),
                     .action = action});
  }
  if (!audience_.has_profiler || kind_ == Kind::record) return;
  const std::string text = fmt::format("{} {}", action, support::printable(audience_.name));
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = sizeof range;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = text.c_str();
  range.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  range.payload.ullValue = ticket;
  // A wait in a loop ends on another thread, and out of turn.
  if (in_loop) {
    range_ = nvtxDomainRangeStartEx(domain(), &range);
  } else {
    nvtxDomainRangePushEx(domain(), &range);
  }
}

void Span::end() noexcept {
  if (audience_.has_profiler && kind_ == Kind::wait_in_loop) nvtxDomainRangeEnd(domain(), range_);
  if (audience_.has_profiler && kind_ == Kind::wait) nvtxDomainRangePop(domain());
  if (audience_.timeline == nullptr) return;
  try {
    audience_.timeline->write({.type = "end", .span = id_, .ns = now(), .ticket = recorded_, .ok = ok_});
  } catch (const std::exception&) {
    return;  // out of memory: the span shows as unfinished
  }
}

}  // namespace cuev::detail
