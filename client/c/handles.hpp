// Which C++ object each type of C handle stands for.
#pragma once

#include <cuev/cuev.h>

#include <cuev/cuev.hpp>
#include <memory>

#include "client/c/handle_table.hpp"
#include "client/c/status.hpp"

namespace cuev::detail::c {

// The C++ ends, slots and messages do not say where their memory is.
template <class Object>
struct Located : Object {
  bool on_gpu;
};

template <class Handle>
struct HandleTraits;

#define CUEV_HANDLE(name, number, ...)            \
  template <>                                     \
  struct HandleTraits<name> {                     \
    using Object = __VA_ARGS__;                   \
    static constexpr std::uint8_t kType = number; \
    static constexpr const char* kName = #name;   \
  }
CUEV_HANDLE(cuev_client, 1, Client);
CUEV_HANDLE(cuev_event, 2, SharedEvent);
CUEV_HANDLE(cuev_local_event, 3, Event);
CUEV_HANDLE(cuev_buffer, 4, SharedBuffer);
CUEV_HANDLE(cuev_channel, 5, Channel);
CUEV_HANDLE(cuev_producer, 6, Located<Producer>);
CUEV_HANDLE(cuev_consumer, 7, Located<Consumer>);
CUEV_HANDLE(cuev_slot, 8, Located<Slot>);
CUEV_HANDLE(cuev_message, 9, Located<Message>);
CUEV_HANDLE(cuev_queue, 10, Queue);
CUEV_HANDLE(cuev_item, 11, QueueItem);
CUEV_HANDLE(cuev_pollable, 12, Pollable);
#undef CUEV_HANDLE

template <class Handle>
using ObjectOf = HandleTraits<Handle>::Object;

[[noreturn]] void throw_bad_handle(const char* type, bool is_null);

template <class Handle>
ObjectOf<Handle>& object_of(Handle handle) {
  void* object = HandleTable::find(HandleTraits<Handle>::kType, reinterpret_cast<std::uintptr_t>(handle));
  if (object == nullptr) throw_bad_handle(HandleTraits<Handle>::kName, handle == nullptr);
  return *static_cast<ObjectOf<Handle>*>(object);
}

// Closes the handle, and gives its object to the caller.
template <class Handle>
std::unique_ptr<ObjectOf<Handle>> take(Handle handle) {
  void* object = HandleTable::remove(HandleTraits<Handle>::kType, reinterpret_cast<std::uintptr_t>(handle));
  if (object == nullptr) throw_bad_handle(HandleTraits<Handle>::kName, handle == nullptr);
  return std::unique_ptr<ObjectOf<Handle>>(static_cast<ObjectOf<Handle>*>(object));
}

template <class Handle>
cuev_status close_handle(Handle handle) {
  return handle == nullptr ? CUEV_OK : status_of([&] { take(handle); });
}

template <class Handle>
cuev_status abandon_handle(Handle handle, const char* cause) {
  return status_of([&] { take(handle)->abandon(cause != nullptr ? cause : ""); });
}

// `make` is not called with nowhere to put its result, since it may take a message.
template <class Handle, class Make>
cuev_status open_handle(Handle* result, const Make& make) {
  return status_of([&] {
    required(result, "the place for the handle") = nullptr;
    std::unique_ptr<ObjectOf<Handle>> object(new ObjectOf<Handle>(make()));
    *result = reinterpret_cast<Handle>(HandleTable::add(HandleTraits<Handle>::kType, object.get()));
    std::ignore = object.release();
  });
}

}  // namespace cuev::detail::c
