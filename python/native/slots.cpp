#include "python/native/slots.hpp"

#include <algorithm>
#include <list>

#include "python/native/thread_safe_ref.hpp"

namespace cuev::python {
namespace {

// A driver call may wait for a thread that needs the GIL.
template <class Call>
void without_gil_if(bool uses_cuda, const Call& call) {
  std::optional<GilReleased> released;
  if (uses_cuda && this_thread_has_gil()) released.emplace();
  call();
}

bool is_failing() {
  return PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_StopIteration) == 0 &&
         PyErr_ExceptionMatches(PyExc_StopAsyncIteration) == 0 &&
         PyErr_ExceptionMatches(PyExc_GeneratorExit) == 0;
}

thread_local const MessageLease* latest_message = nullptr;

}  // namespace

// The members are in this order so that the stream and the memory outlast the slot.
struct SlotLease {
  SlotLease() = default;
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;
  ~SlotLease() {
    if (slot) without_gil_if(is_on_stream, [&] { slot.reset(); });
  }

  ThreadSafeRef stream_owner;
  std::shared_ptr<const SharedBuffer> buffer;  // once its data has been asked for
  pid_t filled_in = 0;
  bool is_on_stream = false;
  std::optional<Slot> slot;
};

struct MessageLease {
  MessageLease() = default;
  MessageLease(const MessageLease&) = delete;
  MessageLease& operator=(const MessageLease&) = delete;
  ~MessageLease() {
    if (!message) return;
    without_gil_if(is_on_stream || !readers.empty(), [&] {
      release_after_readers();
      message.reset();
    });
  }

  // A stream that may be reading what the thread received.
  struct Reader {
    template <class Call>
    void use(const Call& call) const {
      std::optional<driver::ContextScope> scope;
      if (gpu >= 0) scope.emplace(driver::lasting_primary(gpu));
      call(Stream(reinterpret_cast<CUstream>(handle)));
    }

    std::uintptr_t handle = 0;
    int gpu = -1;
    pid_t pid = ::getpid();
    ThreadSafeRef owner;
  };

  void add_reader(StreamHandle handle, int gpu, nb::handle owner) {
    const auto is_it = [&](const Reader& reader) { return reader.handle == handle && reader.gpu == gpu; };
    if (is_on_stream || !handle || std::ranges::any_of(readers, is_it)) return;
    Reader& reader = readers.emplace_front();
    reader.handle = *handle;
    reader.gpu = gpu;
    reader.owner.reset(owner);
  }

  // The latest is as a rule the one that computes, which needs what the others have uploaded anyway.
  void release_after_readers() noexcept {
    try {
      if (!message || readers.empty() || readers.back().pid != ::getpid()) return;
      for (auto other = std::next(readers.begin()); other != readers.end(); ++other) {
        const Event read;
        other->use([&](Stream stream) { read.record(stream); });
        readers.front().use([&](Stream stream) { read.block(stream); });
      }
      readers.front().use([&](Stream stream) { message.value().release(stream); });
    } catch (const std::exception&) {
      return;  // the message's destructor then tries too, and the next receive says if that fails
    }
  }

  ThreadSafeRef stream_owner;
  std::shared_ptr<const SharedBuffer> buffer;
  bool is_on_stream = false;
  std::list<Reader> readers;
  std::optional<Message> message;
};

PythonSlot::PythonSlot(Slot slot, bool is_on_stream, nb::handle owner)
    : lease_(std::make_shared<SlotLease>()) {
  lease_->slot = std::move(slot);
  lease_->is_on_stream = is_on_stream;
  lease_->stream_owner.reset(owner);
}

PythonSlot::~PythonSlot() {
  if (!is_filled() || lease_->filled_in != ::getpid() || PyErr_Occurred() != nullptr) return;
  park_if_unwound([] {
    const char* text =
        "a channel's slot was filled but never published, so no consumer gets it; call its publish(), or "
        "discard()";
    if (PyErr_WarnEx(PyExc_RuntimeWarning, text, 1) != 0) PyErr_WriteUnraisable(nullptr);
  });
}

SlotLease& PythonSlot::lease() const {
  if (lease_ && lease_->slot) return *lease_;
  throw Closed("this slot has been published or discarded; acquire another");
}

std::size_t PythonSlot::offset() const { return lease().slot->offset(); }

bool PythonSlot::is_filled() const { return lease_ && lease_->slot && lease_->buffer; }

Buffer PythonSlot::data() {
  SlotLease& held = lease();
  if (!held.buffer) {
    held.buffer = binding::buffer_of(*held.slot);
    held.filled_in = ::getpid();
  }
  return {{lease_, held.buffer.get()}, held.slot->offset(), held.slot->size(), Buffer::Access::writable};
}

void PythonSlot::publish(StreamHandle handle, int gpu, std::size_t bytes, const nb::bytes& metadata) {
  const auto text = std::as_bytes(std::span(metadata.c_str(), metadata.size()));
  const auto share = lease_;
  consume(lease().slot, [&](Slot& slot) {
    on_stream_or_host(handle, gpu, [&](StreamOrHost where) { slot.publish(where, bytes, text); });
  });
  lease_.reset();
}

void PythonSlot::discard() {
  if (!lease_ || !lease_->slot) return;
  const auto share = std::move(lease_);
  std::optional<Slot> slot = std::exchange(share->slot, std::nullopt);
  without_gil_if(share->is_on_stream, [&] { slot.reset(); });
}

void IteratorLease::release(StreamHandle handle, int gpu, nb::handle owner) {
  if (const auto last = std::move(lease_)) last->add_reader(handle, gpu, owner);
}

PythonMessage::PythonMessage(Message message, bool is_on_stream, nb::handle owner, IteratorLease* iterator)
    : ticket_(message.ticket().value()),
      size_(message.size()),
      metadata_(reinterpret_cast<const char*>(message.metadata().data()), message.metadata().size()),
      own_lease_(std::make_shared<MessageLease>()),
      lease_(own_lease_) {
  own_lease_->message = std::move(message);
  own_lease_->is_on_stream = is_on_stream;
  own_lease_->stream_owner.reset(owner);
  latest_message = own_lease_.get();
  if (iterator != nullptr) std::exchange(iterator->lease_, std::move(own_lease_)).reset();
}

// A signal's handler may raise between the receive and the program's assignment. Python then drops the
// result with the exception set.
PythonMessage::~PythonMessage() {
  if (is_seen_) return;
  const auto lease = lease_.lock();
  if (!lease || !lease->message || lease.get() != latest_message || !is_failing()) return;
  try {
    if (binding::put_back(*lease->message)) lease->message.reset();
  } catch (const std::exception&) {
    return;  // out of memory: it is released
  }
}

void PythonMessage::clear_latest() { latest_message = nullptr; }

std::shared_ptr<MessageLease> PythonMessage::lease() {
  is_seen_ = true;
  if (auto lease = lease_.lock(); lease && lease->message) return lease;
  throw Closed("this message has been released; copy what is needed before that, or keep a view of its data");
}

bool PythonMessage::is_held() {
  is_seen_ = true;
  const auto lease = lease_.lock();
  return lease && lease->message;
}

std::uint64_t PythonMessage::ticket() {
  is_seen_ = true;
  return ticket_;
}

std::size_t PythonMessage::size() {
  is_seen_ = true;
  return size_;
}

nb::bytes PythonMessage::metadata() {
  is_seen_ = true;
  return nb::bytes(metadata_.data(), metadata_.size());
}

std::size_t PythonMessage::offset() { return lease()->message->offset(); }

Buffer PythonMessage::data(StreamHandle handle, int gpu, nb::handle owner) {
  const auto held = lease();
  if (!held->buffer) held->buffer = binding::buffer_of(*held->message);
  Buffer view({held, held->buffer.get()}, held->message->offset(), size_, Buffer::Access::read_only);
  held->add_reader(handle, gpu, owner);
  return view;
}

void PythonMessage::release(StreamHandle handle, int gpu) {
  const auto held = lease();
  consume(held->message, [&](Message& message) {
    on_stream_or_host(handle, gpu, [&](StreamOrHost where) { message.release(where); });
  });
  own_lease_.reset();
}

void bind_slots(nb::module_& module) {
  const auto stream = "stream"_a.none();
  const auto owner = "owner"_a.none();
  nb::class_<PythonSlot>(module, "Slot")
      .def("offset", &PythonSlot::offset)
      .def("data", &PythonSlot::data)
      .def("is_filled", &PythonSlot::is_filled)
      .def("publish", &PythonSlot::publish, stream, "gpu"_a, "size"_a, "metadata"_a)
      .def("discard", &PythonSlot::discard);
  nb::class_<IteratorLease>(module, "IteratorLease")
      .def(nb::init<>())
      .def("release", &IteratorLease::release, stream, "gpu"_a, owner);
  nb::class_<PythonMessage>(module, "Message")
      .def("offset", &PythonMessage::offset)
      .def("size", &PythonMessage::size)
      .def("ticket", &PythonMessage::ticket)
      .def("metadata", &PythonMessage::metadata)
      .def("data", &PythonMessage::data, stream, "gpu"_a, owner)
      .def("is_held", &PythonMessage::is_held)
      .def("release", &PythonMessage::release, stream, "gpu"_a);
}

}  // namespace cuev::python
