#include "client/event/ipc_import.hpp"

#include "client/event/core/event_errors.hpp"
#include "client/process/deferred_deleter.hpp"
#include "client/wait/backoff.hpp"
#include "driver/context.hpp"
#include "support/format.hpp"

namespace cuev::detail {

class IpcImport::ImportedEvent {
 public:
  ImportedEvent(const ContextMapping& home, const IpcHandle& handle)
      : context_(home.context()), context_id_(home.context_id()) {
    const driver::ContextScope scope(context_);  // the stream's may be a green one
    const driver::RelaxedCaptureScope relaxed;
    driver::cuda().ipc_open_event_handle(&event_, handle);
  }
  ImportedEvent(const ImportedEvent&) = delete;
  ImportedEvent& operator=(const ImportedEvent&) = delete;
  ~ImportedEvent() {
    if (event_ == nullptr) return;
    driver::clean_up_in(context_, context_id_,
                        [&](const driver::Api& api) { api.event_destroy.unchecked(event_); });
  }

  [[nodiscard]] CUevent get() const { return event_; }
  [[nodiscard]] std::uint64_t context_id() const { return context_id_; }
  void leave_to_the_context() { event_ = nullptr; }

 private:
  CUcontext context_;
  std::uint64_t context_id_;
  CUevent event_ = nullptr;
};

IpcImport::IpcImport(EventCore& event)
    : event_(event), handle_(event.session().table().handle(event.ref().slot)) {}

IpcHandle IpcImport::give_out_handle() const {
  const CallGuard call(event_);
  require_daemon_if_ipc(event_);
  if (!event_.state().give_out_handle()) {
    throw InvalidArgument(support::format(
        "{} has no CUDA handle, because the process that exported it has ended or its GPU is in "
        "exclusive-process mode; use record and block, which still work",
        event_.describe()));
  }
  return handle_;
}

CUevent IpcImport::event_in(const ContextMapping& home) {
  if (!event_.state().has_handle()) return nullptr;
  const std::lock_guard lock(mutex_);
  if (!imported_ || imported_->context_id() != home.context_id()) {
    try {
      imported_ = std::make_shared<ImportedEvent>(home, handle_);
    } catch (const CudaError& error) {
      if (is_losing_its_handle()) return nullptr;
      throw CudaError(
          support::format("cannot reopen the handle of {}: {}; an ipc event needs the /dev/shm of the "
                          "cuevd that made it, so share that with this container (docker run "
                          "--ipc=host), or use a counter",
                          event_.describe(), error.what()),
          error.code());
    }
  }
  return imported_->get();
}

// The daemon hears of an exporter's end a moment after its handles stop opening.
bool IpcImport::is_losing_its_handle() const {
  const proto::EventState& state = event_.state();
  for (Backoff backoff(std::chrono::seconds(2), WaitPolicy::sleep); state.has_handle() && !state.broken();
       backoff.nap()) {
    if (event_.has_lost_daemon() || event_.session().has_hung_up()) throw_daemon_lost(event_);
    if (!backoff.advance()) return false;
  }
  return true;
}

void IpcImport::release() {
  // The driver can hang on a destroyed event whose record never completes.
  if (imported_ && event_.state().broken()) imported_->leave_to_the_context();
  DeferredDeleter::get().dispose(std::move(imported_), DeferredDeleter::kNoContext);
}

}  // namespace cuev::detail
