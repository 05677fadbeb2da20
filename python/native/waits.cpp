// Waits for several things at once, and waits that have no thread of their own.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "python/native/notification_queue.hpp"

namespace cuev::python {

void bind_waits(nb::module_& module) {
  nb::class_<Waitable>(module, "Waitable").def("query", [](const Waitable& self) {
    return without_gil([&] { return self.query(); });
  });
  module.def(
      "wait_any",
      [](const std::vector<Waitable>& waitables, double timeout) {
        return without_gil([&] { return wait_any(waitables, seconds(timeout)); });
      },
      "waitables"_a, "timeout"_a);
  nb::class_<Pollable>(module, "Pollable")
      .def(nb::init<const Waitable&>(), "waitable"_a)
      .def("fd", &Pollable::fd)
      .def("reset", nb::overload_cast<const Waitable&>(&Pollable::reset), "waitable"_a);

  nb::class_<Subscription>(module, "Subscription").def("cancel", &Subscription::cancel);
  nb::class_<PendingError>(module, "PendingError")
      .def("deliver", &PendingError::deliver, nb::sig("def deliver(self) -> cuev._errors.PeerLost"));
  nb::class_<NotificationQueue>(module, "NotificationQueue")
      .def(nb::init<>())
      .def("fd", &NotificationQueue::fd)
      .def("notify_when_ready", &NotificationQueue::notify_when_ready, "waitable"_a, "key"_a)
      .def("take_all", &NotificationQueue::take_all)
      .def("close_inherited", &NotificationQueue::close_inherited);
}

}  // namespace cuev::python
