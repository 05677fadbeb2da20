#include <cstring>

#include "python/native/notification_queue.hpp"

namespace cuev::python {
namespace {

using OptionalTicket = std::optional<std::uint64_t>;

std::optional<Ticket> ticket_of(OptionalTicket number) {
  return number ? std::optional(Ticket{*number}) : std::nullopt;
}

nb::bytes bytes_of(const IpcHandle& handle) {
  return nb::bytes(reinterpret_cast<const char*>(handle.bytes.data()), handle.bytes.size());
}

// Even a call that only reads may have to reopen the event after a fork, so each releases the GIL.
void bind_shared_event(nb::module_& module) {
  using Self = const SharedEvent&;
  nb::class_<SharedEvent> bound(module, "SharedEvent");
  bind_notify_when_broken(bound);
  bound
      .def(
          "record",
          [](Self self, std::uintptr_t handle, int gpu, double timeout) {
            return on_stream(handle, gpu,
                             [&](Stream stream) { return self.record(stream, seconds(timeout)).value(); });
          },
          "stream"_a, "gpu"_a, "timeout"_a)
      .def(
          "record_from_host",
          [](Self self, double timeout) {
            return without_gil([&] { return self.record(host, seconds(timeout)).value(); });
          },
          "timeout"_a)
      .def(
          "block",
          [](Self self, std::uintptr_t handle, int gpu, OptionalTicket ticket, double timeout) {
            on_stream(handle, gpu,
                      [&](Stream stream) { self.block(stream, ticket_of(ticket), seconds(timeout)); });
          },
          "stream"_a, "gpu"_a, "ticket"_a.none(), "timeout"_a)
      .def(
          "synchronize",
          [](Self self, OptionalTicket ticket, double timeout) {
            without_gil([&] { self.synchronize(ticket_of(ticket), seconds(timeout)); });
          },
          "ticket"_a.none(), "timeout"_a)
      .def(
          "query",
          [](Self self, OptionalTicket ticket) {
            return without_gil([&] { return self.query(ticket_of(ticket)); });
          },
          "ticket"_a.none())
      .def(
          "wait_next",
          [](Self self, std::uint64_t after, double timeout) {
            return without_gil([&] { return self.wait_next(Ticket{after}, seconds(timeout)).value(); });
          },
          "after"_a, "timeout"_a)
      .def(
          "waitable",
          [](Self self, OptionalTicket ticket) {
            return without_gil([&] { return Waitable(self, ticket_of(ticket)); });
          },
          "ticket"_a.none())
      .def(
          "elapsed_time",
          [](Self self, std::uint64_t start, Self other, std::uint64_t end) {
            return without_gil([&] { return self.elapsed_time(Ticket{start}, other, Ticket{end}).count(); });
          },
          "start"_a, "other"_a, "end"_a)
      .def("timing", &SharedEvent::timing)
      .def("issued", [](Self self) { return without_gil([&] { return self.issued().value(); }); })
      .def("completed", [](Self self) { return without_gil([&] { return self.completed().value(); }); })
      .def("name", &SharedEvent::name)
      .def("gpu", [](Self self) { return uuid_of(self.device()); })
      .def("ipc_handle", [](Self self) { return bytes_of(without_gil([&] { return self.ipc_handle(); })); })
      .def("share", [](Self self) { return without_gil([&] { return self.share().text(); }); })
      .def(
          "abandon", [](SharedEvent& self, const nb::bytes& cause) { self.abandon(text_of(cause)); },
          "cause"_a)
      .def("close", &SharedEvent::close);
}

Event make_event(bool timing, bool blocking, bool interprocess, bool external,
                 const std::optional<std::string>& gpu) {
  const EventOptions options{timing, blocking, interprocess, external};
  return gpu ? without_gil([&] { return Event(Device::from_uuid(*gpu), options); }) : Event(options);
}

Event open_handle(const std::string& gpu, const nb::bytes& bytes, bool blocking) {
  IpcHandle handle;
  if (bytes.size() != handle.bytes.size()) {
    throw InvalidArgument("an event's handle has 64 bytes; pass the result of ipc_handle()");
  }
  std::memcpy(handle.bytes.data(), bytes.c_str(), bytes.size());
  return without_gil(
      [&] { return Event::from_ipc_handle(Device::from_uuid(gpu), handle, {.blocking = blocking}); });
}

void bind_local_event(nb::module_& module) {
  using Self = const Event&;
  module.def("make_event", make_event, "timing"_a, "blocking"_a, "interprocess"_a, "external"_a,
             "gpu"_a.none());
  module.def("open_handle", open_handle, "gpu"_a, "handle"_a, "blocking"_a);
  nb::class_<Event>(module, "Event")
      .def(
          "record",
          [](Self self, std::uintptr_t handle, int gpu) {
            on_stream(handle, gpu, [&](Stream stream) { self.record(stream); });
          },
          "stream"_a, "gpu"_a)
      .def(
          "block",
          [](Self self, std::uintptr_t handle, int gpu) {
            on_stream(handle, gpu, [&](Stream stream) { self.block(stream); });
          },
          "stream"_a, "gpu"_a)
      .def("query", [](Self self) { return without_gil([&] { return self.query(); }); })
      .def(
          "synchronize",
          [](Self self, double timeout) { without_gil([&] { self.synchronize(seconds(timeout)); }); },
          "timeout"_a)
      .def(
          "elapsed_time",
          [](Self self, Self end) { return without_gil([&] { return self.elapsed_time(end).count(); }); },
          "end"_a)
      .def(
          "ipc_handle",
          [](Self self, int gpu) {
            return bytes_of(on_stream(0, gpu, [&](Stream /*stream*/) { return self.ipc_handle(); }));
          },
          "gpu"_a)
      .def("handle", [](Self self) { return reinterpret_cast<std::uintptr_t>(self.get()); })
      .def("context", [](Self self) { return reinterpret_cast<std::uintptr_t>(self.context()); })
      .def("gpu", [](Self self) { return uuid_of(self.device()); })
      .def("is_timing", [](Self self) { return self.options().timing; })
      .def("is_blocking", [](Self self) { return self.options().blocking; })
      .def("is_interprocess", [](Self self) { return self.options().interprocess; });
}

}  // namespace

void bind_events(nb::module_& module) {
  bind_shared_event(module);
  bind_local_event(module);
}

}  // namespace cuev::python
