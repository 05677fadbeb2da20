#include "client/channel/ordered_recorder.hpp"

#include "client/process/deferred_deleter.hpp"
#include "driver/gpus.hpp"
#include "support/format.hpp"

namespace cuev::detail {

class OrderedRecorder::SideStream {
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

OrderedRecorder::~OrderedRecorder() {
  DeferredDeleter::get().dispose(std::move(side_), DeferredDeleter::kNoContext);
}

CUstream OrderedRecorder::side_stream(const std::string& gpu) {
  if (!side_ || side_->was_reset()) side_ = std::make_shared<SideStream>(driver::find_gpu(gpu));
  return side_->get();
}

void OrderedRecorder::record_on(CUstream stream) {
  const Ticket ticket{event_.recorder().record(stream, {Timeout{}, WaitPolicy::sleep})};
  last_on_a_stream_ = ticket.value();
  event_.trace(TraceAction::record, stream, ticket);
}

void OrderedRecorder::record(StreamOrHost stream) {
  if (!stream.is_host()) return record_on(stream.stream().get());
  if (last_on_a_stream_ != 0 && event_.completed() >= last_on_a_stream_) last_on_a_stream_ = 0;
  if (event_.is_ipc() || last_on_a_stream_ != 0) return record_on(side_stream(event_.recorder().gpu()));
  const Ticket ticket{event_.recorder().record_from_host({Timeout{}, WaitPolicy::sleep})};
  event_.trace(TraceAction::record, std::nullopt, ticket);
}

StreamPointPtr OrderedRecorder::defer(StreamOrHost stream) const {
  if (!stream.is_host()) event_.recorder().check_can_record(stream.stream().get());
  return point_in(stream);
}

void OrderedRecorder::record(const StreamPointPtr& point) {
  // Reads are over either way, but a reset hides whether a fault had dropped the writes.
  if (point && point->was_reset() && event_.record_order().carries_data) {
    throw CudaError(support::format("the device was reset while a publish on {} waited for an earlier "
                                    "slot; publish or drop every slot before a reset",
                                    wording_.describe()),
                    CUDA_ERROR_CONTEXT_IS_DESTROYED);
  }
  const std::optional<Device> gpu = point && !point->query() ? point->device() : std::nullopt;
  if (!gpu) return record(StreamOrHost(host));
  CUstream stream = side_stream(gpu->uuid());
  point->block(stream);
  record_on(stream);
}

}  // namespace cuev::detail
