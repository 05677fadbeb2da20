// Python's slots and messages. Each shares its place in the ring with the views of its data, and gives it
// back when the last of them has gone. That is done here, because a Python finalizer would swallow Ctrl-C.
#pragma once

#include "python/native/bindings.hpp"
#include "python/native/buffer.hpp"

namespace cuev::python {

using StreamHandle = std::optional<std::uintptr_t>;  // none for the host

template <class Call>
auto on_stream_or_host(StreamHandle handle, int gpu, const Call& call) {
  return handle ? on_stream(*handle, gpu, [&](Stream stream) { return call(stream); })
                : without_gil([&] { return call(host); });
}

// Takes the item out for a call without the GIL, so that no other thread finds it meanwhile.
template <class Item, class Call>
void consume(std::optional<Item>& held, const Call& call) {
  std::optional<Item> item = std::exchange(held, std::nullopt);
  try {
    call(*item);
  } catch (...) {
    held = std::move(item);
    throw;
  }
}

struct SlotLease;
struct MessageLease;

// `owner` is the Python object that keeps the stream alive. All calls need the GIL, which orders them.
class PythonSlot {
 public:
  PythonSlot(Slot slot, bool is_on_stream, nb::handle owner);
  PythonSlot(PythonSlot&&) noexcept = default;
  ~PythonSlot();

  [[nodiscard]] std::size_t offset() const;
  [[nodiscard]] Buffer data();
  [[nodiscard]] bool is_filled() const;
  void publish(StreamHandle handle, int gpu, std::size_t bytes, const nb::bytes& metadata);
  void discard();

 private:
  [[nodiscard]] SlotLease& lease() const;

  std::shared_ptr<SlotLease> lease_;
};

// An iterator's share of its current message, which the `for` loop's variable does not have.
class IteratorLease {
 public:
  // If the thread received the message, its release waits for that stream too.
  void release(StreamHandle handle, int gpu, nb::handle owner);

 private:
  friend class PythonMessage;
  std::shared_ptr<MessageLease> lease_;
};

class PythonMessage {
 public:
  PythonMessage(Message message, bool is_on_stream, nb::handle owner, IteratorLease* iterator);
  PythonMessage(PythonMessage&&) noexcept = default;
  ~PythonMessage();

  // Call it before each receive: only the thread's latest message can go back.
  static void clear_latest();

  [[nodiscard]] std::uint64_t ticket();
  [[nodiscard]] std::size_t size();
  [[nodiscard]] nb::bytes metadata();
  [[nodiscard]] std::size_t offset();
  // The stream is as in `IteratorLease::release`.
  [[nodiscard]] Buffer data(StreamHandle handle, int gpu, nb::handle owner);
  [[nodiscard]] bool is_held();
  void release(StreamHandle handle, int gpu);

 private:
  [[nodiscard]] std::shared_ptr<MessageLease> lease();

  std::uint64_t ticket_;
  std::size_t size_;
  std::string metadata_;
  std::shared_ptr<MessageLease> own_lease_;
  std::weak_ptr<MessageLease> lease_;
  bool is_seen_ = false;
};

void bind_slots(nb::module_& module);

}  // namespace cuev::python
