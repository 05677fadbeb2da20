// The answer of a loader's worker that the trainer has in hand. cuev/torch/_workers/protocol.py describes its
// metadata. It is kept here, so that no signal's handler can lose it on its way into a variable.
#include <nanobind/stl/tuple.h>

#include <charconv>

#include "python/native/slots.hpp"

namespace cuev::python {
namespace {

struct Header {
  char kind = 0;
  std::size_t index_start = 0;  // of a batch
  std::size_t note_start = 0;
  std::size_t note_length = 0;
  std::uint64_t task = 0;  // none for news of a channel
};

constexpr std::string_view kKindsWithNumbers = "bger";

Header header_of(const Message& message) {
  const char* next = reinterpret_cast<const char*>(message.metadata().data());
  const char* end = next + message.metadata().size();
  Header header{.kind = next != end ? *next++ : '\0'};
  if (kKindsWithNumbers.find(header.kind) == std::string_view::npos) return header;
  for (std::size_t* number : {&header.index_start, &header.note_start, &header.note_length, &header.task}) {
    next = std::from_chars(next, end, *number).ptr;
    if (next != end) ++next;
  }
  return header;
}

class AnswerReader {
 public:
  // Whether it has one: the one that it had, or else the next, if that comes at once or within the timeout.
  bool receive(const Consumer& consumer, double timeout) {
    if (message_) return true;
    PythonMessage::clear_latest();
    auto received = without_gil([&]() -> std::optional<Message> {
      if (timeout == 0) return consumer.try_receive(host);
      return consumer.receive(host, seconds(timeout));
    });
    if (!received) return false;
    header_ = header_of(*received);
    message_ = std::move(received);
    read_on(std::nullopt, -1);
    return true;
  }

  [[nodiscard]] bool is_held() const { return message_.has_value(); }
  [[nodiscard]] char kind() const { return header_.kind; }
  [[nodiscard]] std::uint64_t task() const { return header_.task; }
  [[nodiscard]] std::uint64_t latest() const { return latest_; }
  [[nodiscard]] nb::bytes metadata() { return nb::bytes(held().metadata().data(), held().metadata().size()); }

  // Where its slot and its batch's index start in the channel's memory, and where both end.
  [[nodiscard]] std::tuple<std::size_t, std::size_t, std::size_t> extent() {
    const std::size_t start = held().offset();
    return {start, start + header_.index_start, start + held().size()};
  }

  [[nodiscard]] nb::bytes note() {
    if (header_.note_length == 0) return nb::bytes("", 0);
    const std::size_t size = held().size();
    if (header_.note_start > size || header_.note_length > size - header_.note_start)
      throw InvalidArgument("a DataLoader worker's note lies outside its answer");
    return nb::bytes(static_cast<const char*>(held().data()) + header_.note_start, header_.note_length);
  }

  // The release will wait for that stream.
  void read_on(StreamHandle stream, int gpu) {
    stream_ = stream;
    gpu_ = gpu;
  }

  // After a change of channel, answers may come twice.
  void count_as_taken() { latest_ = std::max(latest_, header_.task); }

  void release() {
    count_as_taken();
    held();
    consume(message_, [&](Message& message) {
      on_stream_or_host(stream_, gpu_, [&](StreamOrHost where) { message.release(where); });
    });
  }

  void drop() { message_.reset(); }

 private:
  Message& held() {
    if (!message_) throw Closed("the DataLoader has no answer in hand");
    return *message_;
  }

  std::optional<Message> message_;
  Header header_;
  StreamHandle stream_;
  int gpu_ = -1;
  std::uint64_t latest_ = 0;  // of the tasks whose answers have been taken
};

}  // namespace

void bind_answer_reader(nb::module_& module) {
  nb::class_<AnswerReader>(module, "AnswerReader")
      .def(nb::init<>())
      .def_prop_ro("is_held", &AnswerReader::is_held)
      .def_prop_ro("kind",
                   [](const AnswerReader& self) {
                     const char kind = self.kind();
                     return nb::bytes(&kind, 1);
                   })
      .def_prop_ro("task", &AnswerReader::task)
      .def_prop_ro("latest", &AnswerReader::latest)
      .def("receive", &AnswerReader::receive)
      .def("metadata", &AnswerReader::metadata)
      .def("extent", &AnswerReader::extent)
      .def("note", &AnswerReader::note)
      .def("read_on", &AnswerReader::read_on, "stream"_a.none(), "gpu"_a)
      .def("count_as_taken", &AnswerReader::count_as_taken)
      .def("release", &AnswerReader::release)
      .def("drop", &AnswerReader::drop);
}

}  // namespace cuev::python
