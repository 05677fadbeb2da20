#include "python/native/bindings.hpp"
#include "python/native/buffer.hpp"

namespace cuev::python {
namespace {

using Name = std::optional<nb::bytes>;
using Gpu = std::optional<std::string>;

std::optional<std::string> copy_of(const Name& name) {
  return name ? std::optional(text_of(*name)) : std::nullopt;
}

// Only reaching the daemon is bounded by `timeout`. Later requests get the usual time.
Client connect(const nb::bytes& path, double timeout) {
  return without_gil([&, socket = text_of(path)] {
    Client::connect({.socket = socket, .timeout = seconds(timeout)});
    return Client::connect({.socket = socket});
  });
}

SharedEvent create_event(const Client& client, const Name& name, const Gpu& gpu, bool recorder, bool keep,
                         bool exist_ok, bool timing) {
  const SharedEventOptions options{
      .recorder = recorder, .keep = keep, .exist_ok = exist_ok, .timing = timing};
  return without_gil([&, text = copy_of(name)] {
    return gpu ? client.create_event(text, Device::from_uuid(*gpu), options)
               : client.create_counter(text, options);
  });
}

SharedEvent open_event(const Client& client, const nb::bytes& key, bool is_token, double timeout,
                       bool recorder) {
  const OpenOptions options{.timeout = seconds(timeout), .recorder = recorder};
  return without_gil([&, text = text_of(key)] {
    return is_token ? client.open_event(Token(text), options) : client.open_event(text, options);
  });
}

Buffer create_buffer(const Client& client, const Name& name, std::size_t bytes, const Gpu& gpu, bool keep,
                     bool exist_ok) {
  const BufferOptions options{.keep = keep, .exist_ok = exist_ok};
  return Buffer(without_gil([&, text = copy_of(name)] {
    return gpu ? client.create_buffer(text, bytes, Device::from_uuid(*gpu), options)
               : client.create_buffer(text, bytes, host, options);
  }));
}

Buffer open_buffer(const Client& client, const nb::bytes& key, bool is_token, double timeout) {
  return Buffer(without_gil([&, text = text_of(key)] {
    return is_token ? client.open_buffer(Token(text)) : client.open_buffer(text, seconds(timeout));
  }));
}

Channel create_channel(const Client& client, const Name& name, std::size_t slot_bytes, const Gpu& gpu,
                       const Buffer* buffer, std::size_t slots, std::size_t metadata_bytes, int ipc_gpu,
                       bool ipc, bool latest, bool keep) {
  const ChannelOptions options{slots, metadata_bytes, ipc ? EventKind::ipc : EventKind::counter,
                               latest ? ChannelMode::latest : ChannelMode::queue, keep};
  const auto memory = buffer != nullptr ? buffer->open() : nullptr;
  return on_stream(0, ipc_gpu, [&, text = copy_of(name)](Stream /*stream*/) {
    if (memory) return client.create_channel(text, slot_bytes, memory, options);
    return gpu ? client.create_channel(text, slot_bytes, Device::from_uuid(*gpu), options)
               : client.create_channel(text, slot_bytes, host, options);
  });
}

// With a negative timeout, the error suggests no names.
Channel open_channel(const Client& client, const nb::bytes& key, bool is_token, double timeout) {
  return without_gil([&, text = text_of(key)] {
    if (is_token) return client.open_channel(Token(text));
    return timeout < 0 ? binding::open_channel_at_once(client, text)
                       : client.open_channel(text, seconds(timeout));
  });
}

Queue create_queue(const Client& client, const Name& name, std::size_t max_items, std::size_t max_bytes,
                   bool ipc) {
  const QueueOptions options{max_items, max_bytes, ipc ? EventKind::ipc : EventKind::counter};
  return without_gil([&, text = copy_of(name)] { return client.create_queue(text, options); });
}

Queue open_queue(const Client& client, const nb::bytes& token) {
  return without_gil([&, text = text_of(token)] { return client.open_queue(Token(text)); });
}

}  // namespace

void bind_client(nb::module_& module) {
  const auto name = "name"_a.none();
  const auto gpu = "gpu"_a.none();
  module.def("connect", connect, "socket"_a, "timeout"_a);
  nb::class_<Client>(module, "Client")
      .def("create_event", create_event, name, gpu, "recorder"_a, "keep"_a, "exist_ok"_a, "timing"_a)
      .def("open_event", open_event, "key"_a, "is_token"_a, "timeout"_a, "recorder"_a)
      .def("create_buffer", create_buffer, name, "size"_a, gpu, "keep"_a, "exist_ok"_a)
      .def("open_buffer", open_buffer, "key"_a, "is_token"_a, "timeout"_a)
      .def("create_channel", create_channel, name, "slot_bytes"_a, gpu, "buffer"_a.none(), "slots"_a,
           "metadata_bytes"_a, "ipc_gpu"_a, "ipc"_a, "latest"_a, "keep"_a = false)
      .def("open_channel", open_channel, "key"_a, "is_token"_a, "timeout"_a)
      .def("create_queue", create_queue, name, "max_items"_a, "max_bytes"_a, "ipc"_a)
      .def(
          "revoke",
          [](const Client& self, const nb::bytes& token, bool died) {
            without_gil([&, text = text_of(token)] { binding::revoke(self, Token(text), died); });
          },
          "token"_a, "died"_a)
      .def("open_queue", open_queue, "token"_a)
      .def(
          "remove",
          [](const Client& self, const nb::bytes& key) {
            without_gil([&, text = text_of(key)] { self.remove(text); });
          },
          "name"_a)
      .def("socket",
           [](const Client& self) { return nb::bytes(self.socket().data(), self.socket().size()); });
}

}  // namespace cuev::python
