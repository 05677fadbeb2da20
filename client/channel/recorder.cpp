#include "client/channel/recorder.hpp"

#include <fmt/format.h>
#include "driver/gpus.hpp"
#include "support/text.hpp"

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

Mark mark(StreamOrHost stream) {
  return stream.is_host() ? nullptr : std::make_shared<StreamPoint>(stream.stream());
}

class Recorder::SideStream {
 public:
  explicit SideStream(CUdevice device) : life_(driver::lasting_primary(device)) {
    const driver::ContextScope scope(life_.context());
    const driver::RelaxedCaptureScope relaxed;
    driver::cuda().stream_create(&stream_, CU_STREAM_NON_BLOCKING);
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() {
    driver::clean_up_in(life_.context(), life_.id(),
                        [&](const driver::Api& api) { api.stream_destroy.unchecked(stream_); });
  }

  [[nodiscard]] CUstream get() const { return stream_; }
  [[nodiscard]] bool was_reset() const { return life_.is_over(); }

 private:
  ContextLife life_;
  CUstream stream_ = nullptr;
};

Recorder::~Recorder() { Process::get().janitor().dispose(std::move(side_), Janitor::kNoContext); }

CUstream Recorder::side_stream(const std::string& gpu) {
  if (!side_ || side_->was_reset()) side_ = std::make_shared<SideStream>(driver::find_gpu(gpu));
  return side_->get();
}

void Recorder::record_on(CUstream stream) {
  const Ticket ticket{event_.record(stream, {Timeout{}, WaitPolicy::sleep})};
  last_on_a_stream_ = ticket.value();
  event_.trace(TraceAction::record, stream, ticket);
}

void Recorder::record(StreamOrHost stream) {
  if (!stream.is_host()) return record_on(stream.stream().get());
  if (last_on_a_stream_ != 0 && event_.completed() >= last_on_a_stream_) last_on_a_stream_ = 0;
  if (event_.is_ipc() || last_on_a_stream_ != 0) return record_on(side_stream(event_.recording_gpu()));
  const Ticket ticket{event_.record_from_host({Timeout{}, WaitPolicy::sleep})};
  event_.trace(TraceAction::record, std::nullopt, ticket);
}

Mark Recorder::put_off(StreamOrHost stream) const {
  if (!stream.is_host()) event_.check_can_record(stream.stream().get());
  return mark(stream);
}

void Recorder::record(const Mark& mark) {
  // Reads are over either way, but a reset hides whether a fault had dropped the writes.
  if (mark && mark->was_reset() && event_.name().ends_with("#ready")) {
    const std::string channel = event_.name().substr(0, event_.name().rfind('#'));
    throw CudaError(fmt::format("the device was reset while a publish on channel {} waited for an earlier "
                                "slot; publish or drop every slot before a reset",
                                support::quote(channel)),
                    CUDA_ERROR_CONTEXT_IS_DESTROYED);
  }
  const std::optional<Device> gpu = mark && !mark->query() ? mark->device() : std::nullopt;
  if (!gpu) return record(StreamOrHost(host));
  CUstream stream = side_stream(gpu->uuid());
  mark->block(stream);
  record_on(stream);
}

}  // namespace cuev::detail
