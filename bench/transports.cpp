#include "bench/transports.hpp"

#include <cuev/cuev.h>
#include <dlfcn.h>

#include <array>
#include <filesystem>

#include "bench/pipe.hpp"
#include "driver/memory.hpp"
#include "support/child_process.hpp"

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

void check(cuev_status status) {
  if (status != CUEV_OK) throw Error(cuev_last_error());
}

End c_end(const std::string& socket, const std::string& out_name, const std::string& in_name,
          const EndConfig& config) {
  const cuev_connect_options options{sizeof options, socket.c_str(), 0};
  cuev_client client = nullptr;
  cuev_event out = nullptr;
  cuev_event in = nullptr;
  check(cuev_connect(&options, &client));
  check(cuev_event_open(client, out_name.c_str(), CUEV_FOREVER, nullptr, &out));
  check(cuev_event_open(client, in_name.c_str(), CUEV_FOREVER, nullptr, &in));
  cuev_stream stream = config.stream != nullptr ? config.stream : CUEV_THREAD;
  return {[out, stream](std::uint64_t) { check(cuev_event_record(out, stream, CUEV_FOREVER, nullptr)); },
          [in](std::uint64_t round) { check(cuev_event_synchronize(in, round, CUEV_FOREVER)); }};
}

std::string rust_library() { return support::beside_this_program("libbench_ends.so"); }

// rust/examples/bench_ends.rs has the other side of these.
End rust_end(const std::string& socket, const std::string& out_name, const std::string& in_name,
             const EndConfig& config) {
  void* library = ::dlopen(rust_library().c_str(), RTLD_NOW);
  if (library == nullptr) throw Error(::dlerror());
  const auto open = reinterpret_cast<void* (*)(const char*, const char*)>(::dlsym(library, "open_event"));
  const auto record = reinterpret_cast<void (*)(void*, CUstream)>(::dlsym(library, "record"));
  const auto wait = reinterpret_cast<void (*)(void*, std::uint64_t)>(::dlsym(library, "synchronize"));
  return {[record, out = open(socket.c_str(), out_name.c_str()), config](std::uint64_t) {
            record(out, config.stream);
          },
          [wait, in = open(socket.c_str(), in_name.c_str())](std::uint64_t round) { wait(in, round); }};
}

// Only threads wait in these.
Transport binding_transport(const Client& client, decltype(c_end)* make_end) {
  const auto events = std::make_shared<Pair<SharedEvent>>(
      Pair<SharedEvent>{client.create_counter(), client.create_counter()});
  return [events, make_end, socket = client.socket()](const EndConfig& config) {
    return make_end(socket, mine(*events, config).name(), theirs(*events, config).name(), config);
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

bool has_rust() { return std::filesystem::exists(rust_library()); }

Transport make_transport(Method method, const Client& client) {
  switch (method) {
    case Method::counter:
      return cuev_transport(client.create_counter(), client.create_counter());
    case Method::spinning_counter:
      return cuev_transport(client.create_counter(), client.create_counter(), WaitPolicy::spin);
    case Method::counter_in_c:
      return binding_transport(client, c_end);
    case Method::counter_in_rust:
      return binding_transport(client, rust_end);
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
