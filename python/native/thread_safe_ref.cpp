#include "python/native/thread_safe_ref.hpp"

#include <atomic>
#include <utility>

#include "python/native/gil.hpp"

namespace cuev::python {
namespace {

// Dropped without the GIL, which a thread cannot safely ask for at exit. A list with no lock survives a fork.
struct PendingDecref {
  PyObject* object;
  PendingDecref* next;
};
std::atomic<PendingDecref*> pending_decrefs{nullptr};

void decref(PyObject* object) {
  if (object != nullptr) park_if_unwound([&] { Py_DECREF(object); });
}

}  // namespace

ThreadSafeRef::~ThreadSafeRef() {
  if (object_ == nullptr) return;
  if (this_thread_has_gil()) {
    decref(object_);
  } else if (auto* entry = new (std::nothrow) PendingDecref{object_, pending_decrefs}) {
    while (!pending_decrefs.compare_exchange_weak(entry->next, entry)) continue;
  }
}

void ThreadSafeRef::reset(nanobind::handle object) {
  if (object.is_none() && object_ == nullptr) return;
  decref(std::exchange(object_, object.is_none() ? nullptr : object.inc_ref().ptr()));
  for (PendingDecref* entry = pending_decrefs.exchange(nullptr); entry != nullptr;) {
    decref(entry->object);
    delete std::exchange(entry, entry->next);
  }
}

}  // namespace cuev::python
