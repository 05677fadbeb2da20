#include "bench/links.hpp"

#include <array>

#include "bench/pipe.hpp"
#include "driver/memory.hpp"

namespace cuev::bench {
namespace {

using driver::cuda;

template <class Value>
using Pair = std::array<Value, 2>;

template <class Value>
Value& mine(Pair<Value>& pair, const Place& place) {
  return place.side == 0 ? pair[0] : pair[1];
}
template <class Value>
Value& theirs(Pair<Value>& pair, const Place& place) {
  return place.side == 0 ? pair[1] : pair[0];
}

Link cuev_link(SharedEvent first, SharedEvent second, WaitPolicy policy = WaitPolicy::sleep) {
  const auto events =
      std::make_shared<Pair<SharedEvent>>(Pair<SharedEvent>{std::move(first), std::move(second)});
  return [events, policy](const Place& place) -> End {
    const SharedEvent& out = mine(*events, place);
    const SharedEvent& in = theirs(*events, place);
    End end{[&out](std::uint64_t) { out.record(host); },
            [&in, policy](std::uint64_t round) { in.synchronize(Ticket{round}, {}, policy); }};
    if (place.stream != nullptr) end.signal = [&out, place](std::uint64_t) { out.record(place.stream); };
    if (place.stream_waits)
      end.await = [&in, place](std::uint64_t round) { in.block(place.stream, Ticket{round}); };
    return end;
  };
}

Link pipe_link() {
  return [pipes = std::make_shared<Pair<Pipe>>()](const Place& place) -> End {
    return {[&out = mine(*pipes, place)](std::uint64_t) { out.write('x'); },
            [&in = theirs(*pipes, place)](std::uint64_t) { static_cast<void>(in.read<char>()); }};
  };
}

// A raw event cannot be waited for before it is recorded, so a pipe says when it has been.
Link event_and_pipe_link() {
  return [pipes = std::make_shared<Pair<Pipe>>()](const Place& place) -> End {
    const Pipe& out = mine(*pipes, place);
    const Pipe& in = theirs(*pipes, place);
    CUevent own = create_raw_event();
    CUevent other = nullptr;
    CUipcEventHandle handle{};
    cuda().ipc_get_event_handle(&handle, own);
    out.write(handle);
    cuda().ipc_open_event_handle(&other, in.read<CUipcEventHandle>());
    return {[&out, own, place](std::uint64_t) {
              cuda().event_record(own, place.stream);
              out.write('x');
            },
            [&in, other, place](std::uint64_t) {
              static_cast<void>(in.read<char>());
              if (place.stream_waits) return cuda().stream_wait_event(place.stream, other, 0);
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

Link stream_write_link() {
  return [words = std::make_shared<support::Shared<Pair<Word>>>()](const Place& place) -> End {
    const auto pinned = std::make_shared<driver::HostRegistration>(&**words, sizeof(Pair<Word>));
    const CUdeviceptr out = pinned->address() + (place.side == 0 ? 0 : sizeof(Word));
    return {
        [pinned, out, place](std::uint64_t round) { cuda().stream_write_value(place.stream, out, round, 0); },
        [&in = theirs(**words, place)](std::uint64_t round) { spin_until(in, round); }};
  };
}

// The least that numbering an interprocess event's records can cost.
Link event_and_write_link() {
  return [writes = stream_write_link()](const Place& place) -> End {
    const End end = writes(place);
    return {[write = end.signal, own = create_raw_event(), place](std::uint64_t round) {
              cuda().event_record(own, place.stream);
              write(round);
            },
            end.await};
  };
}

// One word for both directions: side 0 makes it odd, and side 1 even.
Link spin_link() {
  return [shared = std::make_shared<support::Shared<Word>>()](const Place& place) -> End {
    const std::uint64_t first = place.side == 0 ? 1 : 0;
    return {[&word = **shared, first](std::uint64_t round) {
              word.value.store(2 * round - first, std::memory_order_release);
            },
            [&word = **shared, first](std::uint64_t round) { spin_until(word, 2 * round - 1 + first); }};
  };
}

// A word for each direction, as two events have.
Link two_word_spin_link() {
  return [words = std::make_shared<support::Shared<Pair<Word>>>()](const Place& place) -> End {
    return {[&out = mine(**words, place)](std::uint64_t round) {
              out.value.store(round, std::memory_order_release);
            },
            [&in = theirs(**words, place)](std::uint64_t round) { spin_until(in, round); }};
  };
}

}  // namespace

Link make_link(Method method, const Client& client) {
  switch (method) {
    case Method::counter:
      return cuev_link(client.create_counter(), client.create_counter());
    case Method::spinning_counter:
      return cuev_link(client.create_counter(), client.create_counter(), WaitPolicy::spin);
    case Method::ipc:
      return cuev_link(client.create_event(), client.create_event());
    case Method::event_and_pipe:
      return event_and_pipe_link();
    case Method::stream_write:
      return stream_write_link();
    case Method::event_and_write:
      return event_and_write_link();
    case Method::spin:
      return spin_link();
    case Method::spin_on_two_words:
      return two_word_spin_link();
    default:
      return pipe_link();
  }
}

}  // namespace cuev::bench
