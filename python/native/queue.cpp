// Queues. A part or a target is an object with the buffer protocol, or an address.
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <cstring>
#include <list>

#include "python/native/bindings.hpp"

namespace cuev::python {
namespace {

using AnyList = nb::typed<nb::list, nb::any>;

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

// What one call has taken. Whatever is not settled goes back to the queue: a signal's handler may raise
// before the program has it.
class TakenItems {
 public:
  explicit TakenItems(std::vector<QueueItem> items) : items_(std::move(items)) {}
  explicit TakenItems(std::optional<QueueItem> item) {
    if (item) items_.push_back(std::move(*item));
  }
  TakenItems(TakenItems&&) noexcept = default;
  ~TakenItems() {
    try {
      settle(0);
    } catch (const std::exception&) {
      return;  // they came through a fork
    }
  }

  [[nodiscard]] std::size_t size() const { return items_.size(); }
  QueueItem& at(std::size_t index) { return items_.at(index); }

  // Releases the first `count`, and puts the others back.
  void settle(std::size_t count) {
    for (; items_.size() > count; items_.pop_back()) binding::put_back(items_.back());
    items_.clear();
  }

 private:
  std::vector<QueueItem> items_;
};

// With no timeout, this is `try_put`. Returns whether the item went in.
bool put(const Queue& queue, const AnyList& memories, std::optional<double> timeout, std::uintptr_t handle,
         int gpu) {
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
nb::bytes read_parts(const QueueItem& item, std::size_t first, std::size_t end) {
  std::size_t size = 0;
  for (std::size_t index = first; index < end; ++index) {
    if (item.part(index).on_gpu) throw nb::value_error("the item was not put by cuev.Queue in Python");
    size += item.part(index).size;
  }
  auto joined = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  if (!joined.is_valid()) throw nb::python_error();
  char* to = PyBytes_AS_STRING(joined.ptr());
  for (std::size_t index = first; index < end; ++index) {
    const QueuePart part = item.part(index);
    std::memcpy(to, part.data, part.size);
    to += part.size;
  }
  return joined;
}

// None unless each item is one part.
nb::object sole_parts(TakenItems& taken) {
  nb::list parts;
  for (std::size_t which = 0; which < taken.size(); ++which) {
    if (taken.at(which).parts() != 1) return nb::none();
    parts.append(read_parts(taken.at(which), 0, 1));
  }
  return parts;
}

// Each target is a part's index and where it goes.
void copy_parts(TakenItems& taken, std::size_t which, const AnyList& wanted, std::uintptr_t handle, int gpu) {
  QueueItem& item = taken.at(which);
  BufferViews views;
  std::vector<QueueTarget> targets;
  targets.reserve(wanted.size());
  for (const nb::handle target : wanted) {
    const auto index = nb::cast<std::size_t>(target[0]);
    const QueuePart memory = views.add(nb::object(target[1]), PyBUF_WRITABLE);
    if (memory.size != item.part(index).size)
      throw nb::value_error("an array of the item has the wrong size");
    targets.push_back({index, const_cast<void*>(memory.data), memory.on_gpu});
  }
  on_stream(handle, gpu, [&](Stream stream) { item.copy(targets, stream); });
}

template <class Take>
TakenItems taking(const Take& take) {
  return TakenItems(without_gil(take));
}

template <class Result>
auto released_for(Result (Queue::*call)() const) {
  return [call](const Queue& self) { return without_gil([&] { return (self.*call)(); }); };
}

}  // namespace

void bind_queue(nb::module_& module) {
  nb::class_<TakenItems>(module, "TakenItems")
      .def("__len__", &TakenItems::size)
      .def("sole_parts", sole_parts, nb::sig("def sole_parts(self) -> list[bytes] | None"))
      .def(
          "parts", [](TakenItems& self, std::size_t which) { return self.at(which).parts(); }, "which"_a)
      .def(
          "gpu", [](TakenItems& self, std::size_t which) { return uuid_of(self.at(which).device()); },
          "which"_a)
      .def(
          "read",
          [](TakenItems& self, std::size_t which, std::size_t first, std::size_t end) {
            return read_parts(self.at(which), first, end);
          },
          "which"_a, "first"_a, "end"_a)
      .def("copy", copy_parts, "which"_a, "targets"_a, "handle"_a, "gpu"_a)
      .def("settle", &TakenItems::settle, "count"_a);
  nb::enum_<QueueCall>(module, "QueueCall")
      .value("GET", QueueCall::get)
      .value("NEXT", QueueCall::next)
      .value("PUT", QueueCall::put);
  nb::class_<Queue>(module, "Queue")
      .def("put", put, "parts"_a, "timeout"_a.none(), "handle"_a = 0, "gpu"_a = -1)
      .def(
          "get",
          [](const Queue& self, double timeout) {
            return taking([&] { return std::optional(self.get(seconds(timeout))); });
          },
          "timeout"_a)
      .def(
          "next",
          [](const Queue& self, double timeout) {
            return taking([&] { return self.next(seconds(timeout)); });
          },
          "timeout"_a)
      .def("try_get", [](const Queue& self) { return taking([&] { return self.try_get(); }); })
      .def(
          "get_many",
          [](const Queue& self, std::size_t most, double timeout) {
            return taking([&] { return self.get_many(most, seconds(timeout)); });
          },
          "most"_a, "timeout"_a)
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
      .def(
          "expect_end_of",
          [](const Queue& self, pid_t pid) { without_gil([&] { binding::expect_end_of(self, pid); }); },
          "pid"_a)
      .def("close", &Queue::close)
      .def(
          "abandon", [](Queue& self, const nb::bytes& cause) { self.abandon(text_of(cause)); }, "cause"_a);
}

}  // namespace cuev::python
