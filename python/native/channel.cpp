#include "python/native/bindings.hpp"
#include "python/native/buffer.hpp"

namespace cuev::python {
namespace {

using Handle = std::optional<std::uintptr_t>;  // none for the host

template <class Call>
auto on_stream_or_host(Handle handle, int gpu, const Call& call) {
  return handle ? on_stream(*handle, gpu, [&](Stream stream) { return call(stream); })
                : without_gil([&] { return call(host); });
}

// Whether an end is ready does not depend on which stream it is for.
StreamOrHost any_stream_or_host(bool on_host) { return on_host ? StreamOrHost(host) : Stream(); }

// Python collects a producer after an exception as well, so only `close` may end the stream.
struct CollectedProducer {
  explicit CollectedProducer(Producer made) : producer(std::move(made)) {}
  CollectedProducer(CollectedProducer&&) = default;
  ~CollectedProducer() { producer.abandon(); }

  Producer producer;
};

void bind_producer(nb::module_& module) {
  using Self = CollectedProducer&;
  const auto stream = nb::arg().none();
  nb::class_<Slot>(module, "Slot")
      .def("offset", &Slot::offset)
      .def(
          "publish",
          [](Slot& self, Handle handle, int gpu, std::size_t bytes, const nb::bytes& metadata) {
            const auto text = std::as_bytes(std::span(metadata.c_str(), metadata.size()));
            on_stream_or_host(handle, gpu, [&](StreamOrHost where) { self.publish(where, bytes, text); });
          },
          stream, nb::arg(), nb::arg(), nb::arg())
      .def("drop", [](Slot& self) { const Slot dropped = std::move(self); });
  nb::class_<CollectedProducer>(module, "Producer")
      .def(
          "acquire",
          [](Self self, Handle handle, int gpu, double timeout) {
            return on_stream_or_host(handle, gpu, [&](StreamOrHost where) {
              return self.producer.acquire(where, seconds(timeout));
            });
          },
          stream, nb::arg(), nb::arg())
      .def(
          "try_acquire",
          [](Self self, Handle handle, int gpu) {
            return on_stream_or_host(handle, gpu,
                                     [&](StreamOrHost where) { return self.producer.try_acquire(where); });
          },
          stream, nb::arg())
      .def("wait_for_consumers",
           [](Self self, std::size_t count, double timeout) {
             without_gil([&] { self.producer.wait_for_consumers(count, seconds(timeout)); });
           })
      .def("waitable",
           [](Self self, bool on_host) { return Waitable(self.producer, any_stream_or_host(on_host)); })
      .def("close", [](Self self) { self.producer.close(); })
      .def("abandon", [](Self self, const nb::bytes& cause) { self.producer.abandon(text_of(cause)); });
}

void bind_consumer(nb::module_& module) {
  using Self = const Consumer&;
  const auto stream = nb::arg().none();
  nb::class_<Message>(module, "Message")
      .def("offset", &Message::offset)
      .def("size", &Message::size)
      .def("ticket", [](const Message& self) { return self.ticket().value(); })
      .def("metadata",
           [](const Message& self) { return nb::bytes(self.metadata().data(), self.metadata().size()); })
      .def(
          "release",
          [](Message& self, Handle handle, int gpu) {
            on_stream_or_host(handle, gpu, [&](StreamOrHost where) { self.release(where); });
          },
          stream, nb::arg());
  nb::class_<Consumer>(module, "Consumer")
      .def(
          "receive",
          [](Self self, Handle handle, int gpu, double timeout) {
            return on_stream_or_host(
                handle, gpu, [&](StreamOrHost where) { return self.receive(where, seconds(timeout)); });
          },
          stream, nb::arg(), nb::arg())
      .def(
          "try_receive",
          [](Self self, Handle handle, int gpu) {
            return on_stream_or_host(handle, gpu,
                                     [&](StreamOrHost where) { return self.try_receive(where); });
          },
          stream, nb::arg())
      .def("waitable", [](Self self, bool on_host) { return Waitable(self, any_stream_or_host(on_host)); })
      .def("close", &Consumer::close);
}

}  // namespace

void bind_channel(nb::module_& module) {
  using Self = const Channel&;
  bind_producer(module);
  bind_consumer(module);
  nb::class_<Channel>(module, "Channel")
      .def("producer",
           [](Self self) { return CollectedProducer(without_gil([&] { return self.producer(); })); })
      .def("consumer", [](Self self) { return without_gil([&] { return self.consumer(); }); })
      .def("synchronize",
           [](Self self, std::uint64_t ticket, double timeout) {
             without_gil([&] { self.synchronize(Ticket{ticket}, seconds(timeout)); });
           })
      .def("write_when_broken", write_when_broken<Channel>)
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
