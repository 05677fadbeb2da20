// Queues. A part or a target is an object with the buffer protocol, or an address.
#include <nanobind/stl/vector.h>

#include <cstring>
#include <list>

#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

// Keeps objects' memory in place while the GIL is released.
class BufferViews {
 public:
  BufferViews() = default;
  BufferViews(const BufferViews&) = delete;
  BufferViews& operator=(const BufferViews&) = delete;
  ~BufferViews() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // A tuple is an address, a size, and whether that is on a GPU.
  QueuePart add(nb::handle memory, int flags) {
    if (PyBytes_CheckExact(memory.ptr()) && flags == 0)
      return {PyBytes_AS_STRING(memory.ptr()), static_cast<std::size_t>(PyBytes_GET_SIZE(memory.ptr()))};
    if (PyTuple_CheckExact(memory.ptr())) {
      return {reinterpret_cast<const void*>(nb::cast<std::uintptr_t>(memory[0])),
              nb::cast<std::size_t>(memory[1]), nb::cast<bool>(memory[2])};
    }
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(memory.ptr(), &view, flags | PyBUF_ANY_CONTIGUOUS) != 0) throw nb::python_error();
    return {view.buf, static_cast<std::size_t>(view.len)};
  }

 private:
  std::list<Py_buffer> views_;
};

// Unless it is released, it goes back to its queue: a signal's handler may raise before the program has it.
class TakenItem {
 public:
  explicit TakenItem(QueueItem item) : item_(std::move(item)) {}
  TakenItem(TakenItem&& other) noexcept : item_(std::exchange(other.item_, std::nullopt)) {}
  ~TakenItem() {
    try {
      put_back();
    } catch (const std::exception&) {
      return;  // it came through a fork
    }
  }

  QueueItem* operator->() { return &item_.value(); }

  void put_back() {
    if (item_) binding::put_back(*item_);
    release();
  }
  void release() { item_.reset(); }

 private:
  std::optional<QueueItem> item_;
};

// With no timeout, this is `try_put`. Returns whether the item went in.
bool put(const Queue& queue, const nb::list& memories, std::uintptr_t handle, int gpu,
         std::optional<double> timeout) {
  BufferViews views;
  std::vector<QueuePart> parts;
  parts.reserve(memories.size());
  for (const nb::handle memory : memories) parts.push_back(views.add(memory, 0));
  return on_stream(handle, gpu, [&](Stream stream) {
    if (!timeout) return queue.try_put(parts, stream);
    queue.put(parts, stream, seconds(*timeout));
    return true;
  });
}

// The parts from `first` up to `end`, joined.
nb::bytes read_parts(TakenItem& item, std::size_t first, std::size_t end) {
  std::size_t size = 0;
  for (std::size_t index = first; index < end; ++index) {
    if (item->part(index).on_gpu) throw nb::value_error("the item was not put by cuev.Queue in Python");
    size += item->part(index).size;
  }
  auto joined = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!joined.is_valid()) throw nb::python_error();
  char* to = PyBytes_AS_STRING(joined.ptr());
  for (std::size_t index = first; index < end; ++index) {
    const QueuePart part = item->part(index);
    std::memcpy(to, part.data, part.size);
    to += part.size;
  }
  return joined;
}

// Each target is a part's index and where it goes.
void copy_parts(TakenItem& item, const nb::list& wanted, std::uintptr_t handle, int gpu) {
  BufferViews views;
  std::vector<QueueTarget> targets;
  targets.reserve(wanted.size());
  for (const nb::handle target : wanted) {
    const auto index = nb::cast<std::size_t>(target[0]);
    const QueuePart memory = views.add(nb::object(target[1]), PyBUF_WRITABLE);
    if (memory.size != item->part(index).size)
      throw nb::value_error("an array of the item has the wrong size");
    targets.push_back({index, const_cast<void*>(memory.data), memory.on_gpu});
  }
  on_stream(handle, gpu, [&](Stream stream) { item->copy(targets, stream); });
}

std::optional<TakenItem> taken(std::optional<QueueItem> item) {
  return item ? std::optional(TakenItem(std::move(*item))) : std::nullopt;
}

std::vector<TakenItem> get_many(const Queue& queue, std::size_t most, double timeout) {
  auto items = without_gil([&] { return queue.get_many(most, seconds(timeout)); });
  std::vector<TakenItem> all;
  all.reserve(items.size());
  for (QueueItem& item : items) all.emplace_back(std::move(item));
  return all;
}

template <class Result>
auto released_for(Result (Queue::*call)() const) {
  return [call](const Queue& self) { return without_gil([&] { return (self.*call)(); }); };
}

}  // namespace

void bind_queue(nb::module_& module) {
  nb::class_<TakenItem>(module, "QueueItem")
      .def("parts", [](TakenItem& self) { return self->parts(); })
      .def("gpu", [](TakenItem& self) { return uuid_of(self->device()); })
      .def("read", read_parts, "first"_a, "end"_a)
      .def("copy", copy_parts, "targets"_a, "handle"_a, "gpu"_a)
      .def("put_back", &TakenItem::put_back)
      .def("release", &TakenItem::release);
  nb::enum_<QueueCall>(module, "QueueCall")
      .value("GET", QueueCall::get)
      .value("NEXT", QueueCall::next)
      .value("PUT", QueueCall::put);
  nb::class_<Queue>(module, "Queue")
      .def("put", put, "parts"_a, "handle"_a, "gpu"_a, "timeout"_a.none())
      .def(
          "get",
          [](const Queue& self, double timeout) {
            return TakenItem(without_gil([&] { return self.get(seconds(timeout)); }));
          },
          "timeout"_a)
      .def(
          "next",
          [](const Queue& self, double timeout) {
            return taken(without_gil([&] { return self.next(seconds(timeout)); }));
          },
          "timeout"_a)
      .def("try_get", [](const Queue& self) { return taken(without_gil([&] { return self.try_get(); })); })
      .def("get_many", get_many, "most"_a, "timeout"_a)
      .def(
          "flush",
          [](const Queue& self, double timeout) { without_gil([&] { self.flush(seconds(timeout)); }); },
          "timeout"_a)
      .def("finish", released_for(&Queue::finish))
      .def("size", released_for(&Queue::size))
      .def("max_items", released_for(&Queue::max_items))
      .def("memory_bytes", released_for(&Queue::memory_bytes))
      .def("name", &Queue::name)
      .def("share", [](const Queue& self) { return without_gil([&] { return self.share().text(); }); })
      .def(
          "waitable",
          [](const Queue& self, QueueCall call) { return without_gil([&] { return Waitable(self, call); }); },
          "call"_a)
      .def("close", &Queue::close)
      .def(
          "abandon", [](Queue& self, const nb::bytes& cause) { self.abandon(text_of(cause)); }, "cause"_a);
}

}  // namespace cuev::python
