#include "bench/transports.hpp"

#include <array>

#include "bench/pipe.hpp"
#include "driver/memory.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

template <class Value>
using Pair = std::array<Value, 2>;

template <class Value>
Value& mine(Pair<Value>& pair, const EndConfig& config) {
  return config.side == 0 ? pair[0] : pair[1];
}
template <class Value>
Value& theirs(Pair<Value>& pair, const EndConfig& config) {
  return config.side == 0 ? pair[1] : pair[0];
}

Transport cuev_transport(SharedEvent first, SharedEvent second, WaitPolicy policy = WaitPolicy::sleep) {
  const auto events =
      std::make_shared<Pair<SharedEvent>>(Pair<SharedEvent>{std::move(first), std::move(second)});
  return [events, policy](const EndConfig& config) -> End {
    const SharedEvent& out = mine(*events, config);
    const SharedEvent& in = theirs(*events, config);
    End end{[&out](std::uint64_t) { out.record(host); },
            [&in, policy](std::uint64_t round) { in.synchronize(Ticket{round}, {}, policy); }};
    if (config.stream != nullptr) end.signal = [&out, config](std::uint64_t) { out.record(config.stream); };
    if (config.stream_waits)
      end.await = [&in, config](std::uint64_t round) { in.block(config.stream, Ticket{round}); };
    return end;
  };
}

Transport pipe_transport() {
  return [pipes = std::make_shared<Pair<Pipe>>()](const EndConfig& config) -> End {
    return {[&out = mine(*pipes, config)](std::uint64_t) { out.write('x'); },
            [&in = theirs(*pipes, config)](std::uint64_t) { static_cast<void>(in.read<char>()); }};
  };
}

// A raw event cannot be waited for before it is recorded, so a pipe says when it has been.
Transport event_and_pipe_transport() {
  return [pipes = std::make_shared<Pair<Pipe>>()](const EndConfig& config) -> End {
    const Pipe& out = mine(*pipes, config);
    const Pipe& in = theirs(*pipes, config);
    CUevent own = create_raw_event();
    CUevent other = nullptr;
    CUipcEventHandle handle{};
    cuda().ipc_get_event_handle(&handle, own);
    out.write(handle);
    cuda().ipc_open_event_handle(&other, in.read<CUipcEventHandle>());
    return {[&out, own, config](std::uint64_t) {
              cuda().event_record(own, config.stream);
              out.write('x');
            },
            [&in, other, config](std::uint64_t) {
              static_cast<void>(in.read<char>());
              if (config.stream_waits) return cuda().stream_wait_event(config.stream, other, 0);
              cuda().event_synchronize(other);
            }};
  };
}

// CPUs fetch cache lines in pairs.
struct alignas(128) Word {
  std::atomic<std::uint64_t> value;
};

void spin_until(const Word& word, std::uint64_t value) {
  while (word.value.load(std::memory_order_acquire) < value) {
  }
}

Transport stream_write_transport() {
  return [words = std::make_shared<support::Shared<Pair<Word>>>()](const EndConfig& config) -> End {
    const auto pinned = std::make_shared<driver::HostRegistration>(&**words, sizeof(Pair<Word>));
    const CUdeviceptr out = pinned->address() + (config.side == 0 ? 0 : sizeof(Word));
    return {[pinned, out, config](std::uint64_t round) {
              cuda().stream_write_value(config.stream, out, round, 0);
            },
            [&in = theirs(**words, config)](std::uint64_t round) { spin_until(in, round); }};
  };
}

// The least that numbering an interprocess event's records can cost.
Transport event_and_write_transport() {
  return [writes = stream_write_transport()](const EndConfig& config) -> End {
    const End end = writes(config);
    return {[write = end.signal, own = create_raw_event(), config](std::uint64_t round) {
              cuda().event_record(own, config.stream);
              write(round);
            },
            end.await};
  };
}

// One word for both directions: side 0 makes it odd, and side 1 even.
Transport spin_transport() {
  return [shared = std::make_shared<support::Shared<Word>>()](const EndConfig& config) -> End {
    const std::uint64_t first = config.side == 0 ? 1 : 0;
    return {[&word = **shared, first](std::uint64_t round) {
              word.value.store(2 * round - first, std::memory_order_release);
            },
            [&word = **shared, first](std::uint64_t round) { spin_until(word, 2 * round - 1 + first); }};
  };
}

// A word for each direction, as two events have.
Transport two_word_spin_transport() {
  return [words = std::make_shared<support::Shared<Pair<Word>>>()](const EndConfig& config) -> End {
    return {[&out = mine(**words, config)](std::uint64_t round) {
              out.value.store(round, std::memory_order_release);
            },
            [&in = theirs(**words, config)](std::uint64_t round) { spin_until(in, round); }};
  };
}

}  // namespace

Transport make_transport(Method method, const Client& client) {
  switch (method) {
    case Method::counter:
      return cuev_transport(client.create_counter(), client.create_counter());
    case Method::spinning_counter:
      return cuev_transport(client.create_counter(), client.create_counter(), WaitPolicy::spin);
    case Method::ipc:
      return cuev_transport(client.create_event(), client.create_event());
    case Method::event_and_pipe:
      return event_and_pipe_transport();
    case Method::stream_write:
      return stream_write_transport();
    case Method::event_and_write:
      return event_and_write_transport();
    case Method::spin:
      return spin_transport();
    case Method::spin_on_two_words:
      return two_word_spin_transport();
    default:
      return pipe_transport();
  }
}

}  // namespace cuev::bench
