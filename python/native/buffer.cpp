#include "python/native/buffer.hpp"

#include <array>
#include <vector>

#include "python/native/bindings.hpp"
#include "python/native/dlpack.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::python {
namespace {

using BufferPtr = std::shared_ptr<const SharedBuffer>;

// A base class that gives the buffer protocol, which Python code cannot before 3.12.
struct Exporter {
  const Buffer& buffer;
  // torch.frombuffer and others give their Py_buffer back at once, and keep only this object. A fork adds
  // one.
  std::vector<std::shared_ptr<const void>> mappings = {};
};

void* map(const Buffer& buffer) {
  return without_gil(
      [&, share = buffer.open()] { return static_cast<std::byte*>(share->data()) + buffer.offset(); });
}

int fill_view(PyObject* exporter, Py_buffer* view, int flags) {
  auto& [exported, mappings] = nb::cast<Exporter&>(nb::handle(exporter));
  auto share = std::make_unique<BufferPtr>(exported.open());
  const SharedBuffer& buffer = **share;
  if (buffer.device()) {
    const std::string message = support::format(
        "buffer {} is on a GPU; use torch.from_dlpack or cupy.from_dlpack", support::quote(buffer.name()));
    PyErr_SetString(PyExc_BufferError, message.c_str());
    return -1;
  }
  void* const bytes = map(exported);
  if (auto mapping = binding::keep_mapped(buffer); mappings.empty() || mappings.back() != mapping)
    mappings.push_back(std::move(mapping));
  const auto size = static_cast<Py_ssize_t>(exported.size());
  if (PyBuffer_FillInfo(view, exporter, bytes, size, exported.is_read_only() ? 1 : 0, flags) != 0) return -1;
  view->internal = share.release();
  return 0;
}

int get_view(PyObject* exporter, Py_buffer* view, int flags) noexcept {
  view->obj = nullptr;
  try {
    try {
      return fill_view(exporter, view, flags);
    } catch (...) {
      set_python_error(std::current_exception());
    }
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  }
  return -1;
}

void release_view(PyObject* /*exporter*/, Py_buffer* view) noexcept {
  delete static_cast<BufferPtr*>(view->internal);
}

}  // namespace

Buffer::Buffer(BufferPtr buffer) : name_(buffer->name()), size_(buffer->size()), open_(std::move(buffer)) {}

Buffer::Buffer(BufferPtr buffer, std::size_t offset, std::size_t size, Access access)
    : name_(buffer->name()), offset_(offset), size_(size), access_(access), open_(std::move(buffer)) {}

BufferPtr Buffer::open() const {
  if (open_) return open_;
  throw Closed(support::format("buffer {} is closed in this process; open it again", support::quote(name_)));
}

void bind_buffer(nb::module_& module) {
  using Self = const Buffer&;
  nb::class_<Buffer>(module, "Buffer")
      .def("name", [](Self self) { return self.open()->name(); })
      .def("size", &Buffer::size)
      .def("gpu", [](Self self) { return uuid_of(self.open()->device()); })
      .def("data", [](Self self) { return reinterpret_cast<std::uintptr_t>(map(self)); })
      .def("pin", [](Self self) { without_gil([share = self.open()] { share->pin(); }); })
      .def("share",
           [](Self self) { return without_gil([share = self.open()] { return share->share().text(); }); })
      .def(
          "dlpack",
          [](Self self, int device_type, int device_id, bool versioned) {
            const BufferPtr share = self.open();
            return to_dlpack({share, map(self), self.size(), device_type, device_id, self.is_read_only()},
                             versioned);
          },
          "device_type"_a, "device_id"_a, "versioned"_a)
      .def("close", &Buffer::close);

  static const std::array<PyType_Slot, 3> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(get_view)},
                                                 {Py_bf_releasebuffer, reinterpret_cast<void*>(release_view)},
                                                 {0, nullptr}}};
  nb::class_<Exporter>(module, "Exporter", nb::type_slots(slots.data()))
      .def(
          "__init__", [](Exporter* self, Self buffer) { new (self) Exporter{buffer}; }, "buffer"_a,
          nb::keep_alive<1, 2>());
}

}  // namespace cuev::python
