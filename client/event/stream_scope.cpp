#include "client/event/stream_scope.hpp"

#include "client/connection/open_object.hpp"
#include "driver/gpus.hpp"

namespace cuev::detail {

StreamScope::StreamScope(const EventCore& event, CUstream stream) try
    : context_(find_context(event, stream)), current_(context_) {
  if (driver::is_capturing(stream)) {
    throw InvalidArgument(
        "it is capturing a graph, and a replay cannot be numbered; open an ipc event's ipc_handle() with "
        "Event's from_ipc_handle, and capture that instead");
  }
  mapping_ = &event.contexts().of(context_);
} catch (const Error&) {
  rethrow_with("cannot use the stream with " + event.describe());
}

CUcontext StreamScope::find_context(const EventCore& event, CUstream stream) {
  if (CUcontext context = driver::context_of(stream)) return context;
  if (event.is_ipc()) return retained_.emplace(driver::find_gpu(event.gpu())).get();
  throw InvalidArgument(
      "this thread has no CUDA context, and so no default stream; call cudaSetDevice, pass a stream, or "
      "record from the host");
}

}  // namespace cuev::detail
