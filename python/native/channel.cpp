#include "python/native/notification_queue.hpp"
#include "python/native/slots.hpp"

namespace cuev::python {
namespace {

// Whether an end is ready does not depend on which stream it is for.
StreamOrHost any_stream_or_host(bool on_host) { return on_host ? StreamOrHost(host) : Stream(); }

// Python collects a producer after an exception as well, so only `close` may end the stream.
struct AbandoningProducer : Producer {
  explicit AbandoningProducer(Producer made) : Producer(std::move(made)) {}
  AbandoningProducer(AbandoningProducer&&) = default;
  ~AbandoningProducer() { abandon(); }
};

template <class End>
nb::class_<End> bind_end(nb::module_& module, const char* name) {
  using Self = const End&;
  nb::class_<End> bound(module, name);
  bind_notify_when_broken(bound);
  bound
      .def(
          "waitable", [](Self self, bool on_host) { return Waitable(self, any_stream_or_host(on_host)); },
          "on_host"_a)
      .def("is_blocked_by_itself", [](Self self) { return binding::is_blocked_by_itself(self); })
      .def(
          "synchronize",
          [](Self self, std::uint64_t ticket, double timeout) {
            without_gil([&] { self.synchronize(Ticket{ticket}, seconds(timeout)); });
          },
          "ticket"_a, "timeout"_a)
      .def(
          "describe",
          [](Self self, const nb::bytes& role, const nb::bytes& awaited) {
            binding::describe(self, text_of(role), text_of(awaited));
          },
          "role"_a, "awaited"_a);
  return bound;
}

void bind_producer(nb::module_& module) {
  using Self = AbandoningProducer&;
  const auto stream = "stream"_a.none();
  const auto owner = "owner"_a.none() = nb::none();
  bind_end<AbandoningProducer>(module, "Producer")
      .def(
          "acquire",
          [](Self self, StreamHandle handle, int gpu, double timeout, nb::handle its_owner) {
            const auto acquire = [&](StreamOrHost where) { return self.acquire(where, seconds(timeout)); };
            return PythonSlot(on_stream_or_host(handle, gpu, acquire), handle.has_value(), its_owner);
          },
          stream, "gpu"_a, "timeout"_a, owner)
      .def(
          "try_acquire",
          [](Self self, StreamHandle handle, int gpu, nb::handle its_owner) -> std::optional<PythonSlot> {
            auto slot =
                on_stream_or_host(handle, gpu, [&](StreamOrHost where) { return self.try_acquire(where); });
            if (!slot) return std::nullopt;
            return PythonSlot(std::move(*slot), handle.has_value(), its_owner);
          },
          stream, "gpu"_a, owner)
      .def(
          "wait_for_consumers",
          [](Self self, std::size_t count, double timeout) {
            without_gil([&] { self.wait_for_consumers(count, seconds(timeout)); });
          },
          "count"_a, "timeout"_a)
      .def(
          "wait_for_delivery",
          [](Self self, double timeout) { without_gil([&] { self.wait_for_delivery(seconds(timeout)); }); },
          "timeout"_a)
      .def("close", [](Self self) { self.close(); })
      .def(
          "abandon", [](Self self, const nb::bytes& cause) { self.abandon(text_of(cause)); }, "cause"_a);
}

void bind_consumer(nb::module_& module) {
  using Self = const Consumer&;
  const auto stream = "stream"_a.none();
  const auto owner = "owner"_a.none() = nb::none();
  const auto lease = "lease"_a.none() = nb::none();
  bind_end<Consumer>(module, "Consumer")
      .def(
          "receive",
          [](Self self, StreamHandle handle, int gpu, double timeout, nb::handle its_owner,
             IteratorLease* its_lease) {
            PythonMessage::clear_latest();
            const auto receive = [&](StreamOrHost where) { return self.receive(where, seconds(timeout)); };
            return PythonMessage(on_stream_or_host(handle, gpu, receive), handle.has_value(), its_owner,
                                 its_lease);
          },
          stream, "gpu"_a, "timeout"_a, owner, lease)
      .def(
          "try_receive",
          [](Self self, StreamHandle handle, int gpu, nb::handle its_owner,
             IteratorLease* its_lease) -> std::optional<PythonMessage> {
            PythonMessage::clear_latest();
            auto message =
                on_stream_or_host(handle, gpu, [&](StreamOrHost where) { return self.try_receive(where); });
            if (!message) return std::nullopt;
            return PythonMessage(std::move(*message), handle.has_value(), its_owner, its_lease);
          },
          stream, "gpu"_a, owner, lease)
      .def("held", binding::messages_held_by)
      .def("close", &Consumer::close);
}

}  // namespace

void bind_channel(nb::module_& module) {
  using Self = const Channel&;
  bind_slots(module);
  bind_producer(module);
  bind_consumer(module);
  nb::class_<Channel> bound(module, "Channel");
  bind_notify_when_broken(bound);
  bound
      .def("producer",
           [](Self self) { return AbandoningProducer(without_gil([&] { return self.producer(); })); })
      .def("consumer", [](Self self) { return without_gil([&] { return self.consumer(); }); })
      .def(
          "synchronize",
          [](Self self, std::uint64_t ticket, double timeout) {
            without_gil([&] { self.synchronize(Ticket{ticket}, seconds(timeout)); });
          },
          "ticket"_a, "timeout"_a)
      .def("published", [](Self self) { return without_gil([&] { return self.published().value(); }); })
      .def("buffer", [](Self self) { return Buffer(without_gil([&] { return self.buffer(); })); })
      .def("name", &Channel::name)
      .def("slots", &Channel::slots)
      .def("slot_bytes", &Channel::slot_bytes)
      .def("is_ipc", [](Self self) { return self.kind() == EventKind::ipc; })
      .def("is_latest", [](Self self) { return self.mode() == ChannelMode::latest; })
      .def("share", [](Self self) { return without_gil([&] { return self.share().text(); }); })
      .def("close", &Channel::close);
}

}  // namespace cuev::python
