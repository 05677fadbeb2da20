#pragma once

#include <nanobind/nanobind.h>

namespace cuev::python {

// A reference to a Python object that any thread may drop, with or without the GIL.
class ThreadSafeRef {
 public:
  ThreadSafeRef() = default;
  ThreadSafeRef(const ThreadSafeRef&) = delete;
  ThreadSafeRef& operator=(const ThreadSafeRef&) = delete;
  ~ThreadSafeRef();

  // Needs the GIL. None keeps nothing.
  void reset(nanobind::handle object);
  [[nodiscard]] nanobind::object get() const {
    return nanobind::borrow(object_ != nullptr ? object_ : Py_None);
  }

 private:
  PyObject* object_ = nullptr;
};

}  // namespace cuev::python
