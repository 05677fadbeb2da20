#include "client/channel/recorder.hpp"

#include "driver/gpus.hpp"

namespace cuev::detail {

Mark mark(StreamOrHost stream) {
  if (stream.is_host()) return nullptr;
  auto event = std::make_shared<Event>();
  event->record(stream.stream());
  return event;
}

class Recorder::SideStream {
 public:
  explicit SideStream(CUdevice device) : context_(driver::lasting_primary(device)) {
    const driver::ContextScope scope(context_);
    const driver::RelaxedCaptureScope relaxed;
    context_id_ = driver::id_of(context_);
    driver::cuda().stream_create(&stream_, CU_STREAM_NON_BLOCKING);
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;
  ~SideStream() {
    driver::clean_up_in(context_, context_id_,
                        [&](const driver::Api& api) { api.stream_destroy.unchecked(stream_); });
  }

  [[nodiscard]] CUstream get() const { return stream_; }

 private:
  CUcontext context_;
  std::uint64_t context_id_ = 0;
  CUstream stream_ = nullptr;
};

Recorder::~Recorder() { Process::get().janitor().dispose(std::move(side_), Janitor::kNoContext); }

CUstream Recorder::side_stream(const std::string& gpu) {
  if (!side_) side_ = std::make_shared<SideStream>(driver::find_gpu(gpu));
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
  const std::optional<Device> gpu = mark && !mark->query() ? mark->device() : std::nullopt;
  if (!gpu) return record(StreamOrHost(host));
  CUstream stream = side_stream(gpu->uuid());
  mark->block(stream);
  record_on(stream);
}

}  // namespace cuev::detail
