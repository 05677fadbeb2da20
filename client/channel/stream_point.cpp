#include "client/channel/stream_point.hpp"

namespace cuev::detail {

bool ContextLife::is_over() const noexcept {
  if (context_ == nullptr) return false;
  unsigned long long now = 0;
  const CUresult result = driver::loaded_cuda().ctx_get_id.unchecked(context_, &now);
  if (result == CUDA_SUCCESS) return now != id_;
  return result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT;
}

StreamPoint::StreamPoint(Stream stream) {
  event_.record(stream);
  life_ = ContextLife(event_.context());
}

StreamPointPtr point_in(StreamOrHost stream) {
  return stream.is_host() ? nullptr : std::make_shared<StreamPoint>(stream.stream());
}

}  // namespace cuev::detail
