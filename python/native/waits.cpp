#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>

#include <mutex>

#include "python/native/bindings.hpp"
#include "support/standard_fds.hpp"
#include "support/system_error.hpp"

namespace cuev::python {
namespace {

// Tells an event loop which of its waits are ready, through one descriptor.
class Mailbox {
 public:
  Mailbox() {
    const support::StandardFdsFilled filled;
    box_->fd.reset(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!box_->fd) support::throw_errno("create a descriptor for the event loop");
  }

  [[nodiscard]] int fd() const { return box_->fd.get(); }

  [[nodiscard]] Subscription watch(const Waitable& waitable, std::uint64_t key) const {
    return waitable.on_ready([box = box_, key] {
      const std::lock_guard lock(box->mutex);
      box->keys.push_back(key);
      ::eventfd_write(box->fd.get(), 1);
    });
  }

  [[nodiscard]] std::vector<std::uint64_t> take() const {
    const std::lock_guard lock(box_->mutex);
    eventfd_t count = 0;
    ::eventfd_read(fd(), &count);
    return std::exchange(box_->keys, {});
  }

 private:
  struct Box {
    support::UniqueFd fd;
    std::mutex mutex;
    std::vector<std::uint64_t> keys;
  };

  std::shared_ptr<Box> box_ = std::make_shared<Box>();
};

}  // namespace

void bind_waits(nb::module_& module) {
  nb::class_<Waitable>(module, "Waitable").def("query", [](const Waitable& self) {
    return without_gil([&] { return self.query(); });
  });
  module.def("wait_any", [](const std::vector<Waitable>& waitables, double timeout) {
    return without_gil([&] { return wait_any(waitables, seconds(timeout)); });
  });
  nb::class_<Pollable>(module, "Pollable")
      .def(nb::init<const Waitable&>())
      .def("fd", &Pollable::fd)
      .def("reset", nb::overload_cast<const Waitable&>(&Pollable::reset));
  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def("fd", &Mailbox::fd)
      .def("watch", &Mailbox::watch)
      .def("take", &Mailbox::take);
}

}  // namespace cuev::python
