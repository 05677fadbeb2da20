// Checks the C API's arguments, and converts them.
#pragma once

#include <span>

#include "client/c/handles.hpp"

namespace cuev::detail::c {

inline Timeout timeout_of(std::int64_t nanoseconds) { return std::chrono::nanoseconds(nanoseconds); }

inline std::optional<Ticket> ticket_of(std::uint64_t ticket) {
  return ticket == CUEV_LATEST ? std::nullopt : std::optional(Ticket{ticket});
}

inline OptionalName name_or_none(const char* name) {
  return name != nullptr ? OptionalName(name) : std::nullopt;
}
inline std::string_view required_name(const char* name) { return &required(name, "the name"); }

// Refuses CUEV_THREAD.
Stream stream_of(cuev_stream stream);

inline StreamOrHost stream_or_thread(cuev_stream stream) {
  return stream == CUEV_THREAD ? StreamOrHost(host) : StreamOrHost(stream_of(stream));
}

// For a call that needs a stream only for bytes on a GPU.
inline Stream stream_for(bool on_gpu, cuev_stream stream) { return on_gpu ? stream_of(stream) : Stream(); }

// Calls `create` with `cuev::host` or with a `Device`.
template <class Create>
auto on_device(int device, const Create& create) {
  return device == CUEV_HOST ? create(host) : create(Device::ordinal(device));
}

void copy_options(const void* given, std::span<std::byte> known);
void check_flags(std::uint64_t flags, std::uint64_t allowed);

// The fields that an older program lacks are 0.
template <class Options>
Options read_options(const Options* given) {
  Options options{};
  if (given != nullptr) copy_options(given, std::as_writable_bytes(std::span(&options, 1)));
  return options;
}

class Flags {
 public:
  Flags(std::uint64_t flags, std::uint64_t allowed) : flags_(flags) { check_flags(flags, allowed); }
  Flags(const cuev_options* options, std::uint64_t allowed) : Flags(read_options(options).flags, allowed) {}

  [[nodiscard]] bool has(std::uint64_t flag) const { return (flags_ & flag) != 0; }
  [[nodiscard]] EventKind kind() const { return has(CUEV_IPC) ? EventKind::ipc : EventKind::counter; }

 private:
  std::uint64_t flags_;
};

// Calls `open` with a token, or with a name and a timeout.
template <class Open>
auto by_name_or_token(const char* name, std::int64_t timeout, const cuev_options* options, const Open& open) {
  const std::string_view text = required_name(name);
  return Flags(options, CUEV_BY_TOKEN).has(CUEV_BY_TOKEN) ? open(Token(std::string(text)))
                                                          : open(text, timeout_of(timeout));
}

template <class Handle>
cuev_status give_name(Handle handle, const char** name) {
  return give(name, [&] { return object_of(handle).name().c_str(); });
}

void check_room_for_token(const char* token, std::size_t capacity);

template <class Handle>
cuev_status give_token(Handle handle, char* token, std::size_t capacity) {
  return status_of([&] {
    check_room_for_token(token, capacity);
    token[object_of(handle).share().text().copy(token, capacity - 1)] = '\0';
  });
}

// For a buffer or a slot. `on_gpu` may be null.
template <class Memory>
void give_memory(const Memory& memory, bool is_on_gpu, void** data, std::size_t* bytes, int* on_gpu) {
  required(bytes, "the place for the size") = memory.size();
  required(data, "the place for the address") = nullptr;
  *data = memory.data();
  if (on_gpu != nullptr) *on_gpu = is_on_gpu ? 1 : 0;
}

}  // namespace cuev::detail::c
