#include "client/trace/trace_scope.hpp"

#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "support/thread_id.hpp"

namespace cuev::detail {
namespace {

// Null unless a profiler has injected itself, so that no range's text is made for nobody.
nvtxDomainHandle_t nvtx_domain() {
  static nvtxDomainHandle_t made = nvtxDomainCreateA("cuev");
  return made;
}

std::uint64_t now_ns() {
  return static_cast<std::uint64_t>(support::Clock::now().time_since_epoch().count());
}

}  // namespace

TraceSinks::TraceSinks(std::uint64_t table_id, std::uint64_t object_id, const std::string& event_name)
    : file(TraceFile::of_this_process()),
      has_profiler(nvtx_domain() != nullptr),
      present(file != nullptr || has_profiler),
      table(table_id),
      object(object_id),
      name(event_name) {
  if (file != nullptr) file->write({.type = "event", .name = name, .table = table, .object = object});
}

void TraceScope::begin(const char* action, std::uint64_t ticket) {
  const bool in_loop = kind_ == Kind::wait_in_loop;
  if (TraceFile* file = sinks_.file) {
    id_ = file->next_span();
    file->write({.type = "begin",
                 .table = sinks_.table,
                 .object = sinks_.object,
                 .span = id_,
                 .ns = now_ns(),
                 .ticket = ticket,
                 .thread = in_loop ? 0 : static_cast<std::uint32_t>(support::thread_id()),
                 .action = action});
  }
  if (!sinks_.has_profiler || kind_ == Kind::record) return;
  const std::string text = support::format("{} {}", action, support::printable(sinks_.name));
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = sizeof range;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = text.c_str();
  range.payloadType = NVTX_PAYLOAD_TYPE_UNSIGNED_INT64;
  range.payload.ullValue = ticket;
  // A wait in a loop ends on another thread, and out of turn.
  if (in_loop) {
    range_ = nvtxDomainRangeStartEx(nvtx_domain(), &range);
  } else {
    nvtxDomainRangePushEx(nvtx_domain(), &range);
  }
}

void TraceScope::end() noexcept {
  if (sinks_.has_profiler && kind_ == Kind::wait_in_loop) nvtxDomainRangeEnd(nvtx_domain(), range_);
  if (sinks_.has_profiler && kind_ == Kind::wait) nvtxDomainRangePop(nvtx_domain());
  if (sinks_.file == nullptr) return;
  try {
    sinks_.file->write({.type = "end", .span = id_, .ns = now_ns(), .ticket = recorded_, .ok = ok_});
  } catch (const std::exception&) {
    return;  // out of memory: the span shows as unfinished
  }
}

}  // namespace cuev::detail
