// The C API's own work: its handles, arguments and statuses, and that each call reaches the right one in C++.
#include <cuev/cuev.h>
#include <poll.h>

#include <cstring>
#include <limits>
#include <thread>

#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

constexpr std::int64_t kPatience = CUEV_SECONDS(60);

#define EXPECT_C_OK(call) EXPECT_EQ((call), CUEV_OK) << cuev_last_error()

MATCHER_P2(is_failure, status, words, "") {
  *result_listener << cuev_status_name(arg) << ": " << cuev_last_error();
  return arg == status && std::strstr(cuev_last_error(), words) != nullptr;
}

auto is_refusal(const char* words) { return is_failure(CUEV_INVALID_ARGUMENT, words); }

// Calls a function whose last argument is its result. It leaves the handles that it gets open.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments... arguments) {
  Result result{};
  EXPECT_C_OK(function(arguments..., &result));
  return result;
}

cuev_client connect_in_c(const Daemon& daemon) {
  const std::string socket = daemon.socket();
  const cuev_connect_options options{sizeof options, socket.c_str(), kPatience};
  return result_of<cuev_client>(cuev_connect, &options);
}

cuev_options with_flags(std::uint64_t flags) { return {sizeof(cuev_options), flags}; }

std::string_view text_in(const cuev_bytes& bytes) {
  return {static_cast<const char*>(bytes.data), bytes.size};
}

bool becomes_readable(cuev_pollable pollable, int timeout_ms = 60'000) {
  pollfd wanted{result_of<int>(cuev_pollable_fd, pollable), POLLIN, 0};
  return ::poll(&wanted, 1, timeout_ms) == 1;
}

class CApiTest : public DaemonTest {
 protected:
  cuev_event counter(const char* name = nullptr, const cuev_options* options = nullptr) const {
    return result_of<cuev_event>(cuev_counter_create, c, name, options);
  }

  cuev_client c = connect_in_c(daemon);
};

// A handle is `number`, and any other argument is good, or else with no `room` null.
template <class Argument>
Argument made_up(std::uintptr_t number, void* room) {
  using Target = std::remove_cv_t<std::remove_pointer_t<Argument>>;
  if constexpr (std::is_same_v<Argument, int>) {
    return CUEV_HOST;
  } else if constexpr (!std::is_pointer_v<Argument>) {
    return CUEV_TOKEN_BYTES;
  } else if constexpr (std::is_same_v<Argument, cuev_stream> || requires(Target options) { options.flags; }) {
    return nullptr;
  } else if constexpr (requires { sizeof(Target); } || std::is_void_v<Target>) {
    return static_cast<Argument>(room);
  } else {
    return reinterpret_cast<Argument>(number);
  }
}

template <class... Arguments>
void expect_refusal(std::uintptr_t number, cuev_status (*function)(Arguments...)) {
  std::array<std::uint64_t, 3 * CUEV_TOKEN_BYTES> room{};
  EXPECT_EQ(function(made_up<Arguments>(number, nullptr)...), CUEV_INVALID_ARGUMENT);
  EXPECT_THAT(function(made_up<Arguments>(number, room.data())...), is_refusal("the cuev_"));
}

template <class... Functions>
void expect_refusals(std::uintptr_t number, Functions... functions) {
  (expect_refusal(number, functions), ...);
}

TEST_F(CApiTest, EveryCallRefusesANullClosedOrMadeUpHandle) {
  cuev_event closed = counter();
  EXPECT_C_OK(cuev_event_close(closed));
  cuev_event in_its_place = counter();
  for (const std::uintptr_t number :
       {std::uintptr_t{0}, std::uintptr_t{1}, UINTPTR_MAX, reinterpret_cast<std::uintptr_t>(closed),
        reinterpret_cast<std::uintptr_t>(this)}) {
    expect_refusals(
        number, cuev_buffer_create, cuev_buffer_data, cuev_buffer_name, cuev_buffer_open, cuev_buffer_pin,
        cuev_buffer_share, cuev_channel_consumer, cuev_channel_create, cuev_channel_name, cuev_channel_open,
        cuev_channel_pin, cuev_channel_producer, cuev_channel_share, cuev_consumer_pollable,
        cuev_consumer_receive, cuev_consumer_synchronize, cuev_counter_create, cuev_event_abandon,
        cuev_event_block, cuev_event_create, cuev_event_elapsed, cuev_event_ipc_handle, cuev_event_name,
        cuev_event_open, cuev_event_pollable, cuev_event_query, cuev_event_record, cuev_event_share,
        cuev_event_synchronize, cuev_event_tickets, cuev_event_wait_next, cuev_item_copy, cuev_item_part,
        cuev_item_parts, cuev_item_release, cuev_local_event_block, cuev_local_event_elapsed,
        cuev_local_event_ipc_handle, cuev_local_event_query, cuev_local_event_record,
        cuev_local_event_synchronize, cuev_message_data, cuev_message_metadata, cuev_message_release,
        cuev_message_ticket, cuev_pollable_fd, cuev_pollable_reset, cuev_pollable_reset_to,
        cuev_producer_abandon, cuev_producer_acquire, cuev_producer_pollable,
        cuev_producer_wait_for_consumers, cuev_producer_wait_for_delivery, cuev_queue_abandon,
        cuev_queue_create, cuev_queue_finish, cuev_queue_flush, cuev_queue_get, cuev_queue_get_pollable,
        cuev_queue_name, cuev_queue_next, cuev_queue_next_pollable, cuev_queue_open, cuev_queue_put,
        cuev_queue_put_pollable, cuev_queue_share, cuev_queue_size, cuev_remove, cuev_slot_data,
        cuev_slot_publish);
    if (number != 0)
      expect_refusals(number, cuev_buffer_close, cuev_channel_close, cuev_client_close, cuev_consumer_close,
                      cuev_event_close, cuev_item_close, cuev_local_event_close, cuev_message_close,
                      cuev_pollable_close, cuev_producer_close, cuev_queue_close, cuev_slot_close);
  }
  EXPECT_THAT(
      (std::array{cuev_connect(nullptr, nullptr), cuev_device_count(nullptr),
                  cuev_local_event_create(nullptr, nullptr), cuev_local_event_open(0, nullptr, nullptr)}),
      testing::Each(CUEV_INVALID_ARGUMENT));
  EXPECT_C_OK(cuev_event_close(nullptr));
  EXPECT_THAT(cuev_queue_close(reinterpret_cast<cuev_queue>(in_its_place)), is_refusal("not a cuev_queue"));
  EXPECT_C_OK(cuev_event_record(in_its_place, CUEV_THREAD, 0, nullptr));
}

TEST_F(CApiTest, OtherBadArgumentsAreRefusedByName) {
  cuev_event event = counter();
  cuev_event other = event;
  std::array<char, 8> small{};
  EXPECT_THAT(cuev_event_open(c, nullptr, 0, nullptr, &other), is_refusal("name is null"));
  EXPECT_EQ(other, nullptr);
  EXPECT_THAT(cuev_counter_create(c, "\xff", nullptr, &other), is_refusal("UTF-8"));
  EXPECT_THAT(cuev_counter_create(c, "name", nullptr, nullptr), is_refusal("place"));
  EXPECT_EQ(cuev_event_open(c, "name", 0, nullptr, &other), CUEV_NOT_FOUND);
  EXPECT_THAT(cuev_event_create(c, "name", CUEV_HOST, nullptr, &other), is_refusal("cuev_counter_create"));
  EXPECT_THAT(cuev_event_create(c, "name", -7, nullptr, &other), is_refusal("-7"));
  EXPECT_THAT(cuev_event_share(event, small.data(), small.size()), is_refusal("CUEV_TOKEN_BYTES"));
  EXPECT_THAT(cuev_event_share(event, nullptr, CUEV_TOKEN_BYTES), is_refusal("null"));
  EXPECT_THAT(cuev_event_query(event, 1, nullptr), is_refusal("null"));
  EXPECT_THAT(cuev_event_record(event, reinterpret_cast<cuev_stream>(5), 0, nullptr),
              is_refusal("0x5 is not"));
  EXPECT_THAT(cuev_event_block(event, reinterpret_cast<cuev_stream>(event), 1, 0),
              is_refusal("not a CUDA stream"));
  EXPECT_STREQ(cuev_status_name(-1), "an unknown status");
  EXPECT_STREQ(cuev_status_name(CUEV_CUDA_ERROR), "CUEV_CUDA_ERROR");
  for (const double seconds : {1e10, std::numeric_limits<double>::infinity()})
    EXPECT_EQ(CUEV_SECONDS(seconds), CUEV_FOREVER);
  EXPECT_STREQ(cuev_version(), CUEV_VERSION);
}

TEST_F(CApiTest, OptionsMayBeOfAnOlderOrANewerRelease) {
  cuev_channel channel = nullptr;
  const auto create = [&](std::array<std::size_t, 5> fields) {
    return cuev_channel_create(c, nullptr, 8, CUEV_HOST,
                               reinterpret_cast<cuev_channel_options*>(fields.data()), &channel);
  };
  const auto slots = [&] {
    return client.open_channel(result_of<const char*>(cuev_channel_name, channel)).slots();
  };
  EXPECT_C_OK(create({16, 0, 7}));
  EXPECT_EQ(slots(), 4);
  EXPECT_C_OK(create({40, 0, 7}));
  EXPECT_EQ(slots(), 7);
  EXPECT_THAT(create({40, 0, 7, 0, 1}), is_refusal("upgrade"));
  EXPECT_THAT(create({0, 0, 7}), is_refusal("sizeof"));
  EXPECT_THAT(create({SIZE_MAX}), is_refusal("sizeof"));
  EXPECT_THAT(create({32, CUEV_TIMING}), is_refusal("flags 0x8"));
}

TEST_F(CApiTest, EachThreadHasItsOwnLastError) {
  EXPECT_EQ(cuev_remove(c, "mine"), CUEV_NOT_FOUND);
  std::thread([&] {
    EXPECT_STREQ(cuev_last_error(), "");
    EXPECT_THAT(cuev_remove(c, "theirs"), is_failure(CUEV_NOT_FOUND, "theirs"));
  }).join();
  counter();
  EXPECT_THAT(cuev_last_error(), testing::HasSubstr("mine"));
}

TEST_F(CApiTest, ThreadsOpenAndCloseManyHandlesAtOnce) {
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([] {
      std::vector<cuev_local_event> events(1500);
      for (int round = 0; round < 2; ++round) {
        for (auto& event : events) EXPECT_C_OK(cuev_local_event_create(nullptr, &event));
        for (auto* event : events) EXPECT_C_OK(cuev_local_event_close(event));
      }
    });
  }
}

TEST_F(CApiTest, AnEventHasTicketsTimesAndEndings) {
  const cuev_options options = with_flags(CUEV_TIMING | CUEV_KEEP);
  cuev_event event = counter("ready", &options);
  cuev_event other = nullptr;
  auto* pollable = result_of<cuev_pollable>(cuev_event_pollable, event, CUEV_LATEST);
  EXPECT_EQ(cuev_counter_create(c, "ready", nullptr, &other), CUEV_ALREADY_EXISTS);
  EXPECT_THAT(cuev_event_synchronize(event, 1, 0), is_failure(CUEV_TIMEOUT, "ready"));
  EXPECT_EQ(result_of<int>(cuev_event_query, event, 1U), 0);
  EXPECT_FALSE(becomes_readable(pollable, 0));

  std::array<char, CUEV_TOKEN_BYTES> token{};
  EXPECT_C_OK(cuev_event_share(event, token.data(), token.size()));
  const cuev_options by_token = with_flags(CUEV_BY_TOKEN);
  in_process([&] {
    other = result_of<cuev_event>(cuev_event_open, c, token.data(), 0, &by_token);
    for (const std::uint64_t ticket : {1U, 2U})
      EXPECT_EQ(result_of<std::uint64_t>(cuev_event_record, other, CUEV_THREAD, kPatience), ticket);
    EXPECT_C_OK(cuev_event_abandon(other, "the disk is full"));
  });
  EXPECT_TRUE(becomes_readable(pollable));
  EXPECT_EQ(result_of<std::uint64_t>(cuev_event_wait_next, event, 0U, kPatience), 2);
  std::uint64_t issued = 0;
  EXPECT_EQ(result_of<std::uint64_t>(cuev_event_tickets, event, &issued), 2);
  EXPECT_EQ(issued, 2);
  EXPECT_GT(result_of<double>(cuev_event_elapsed, event, 1U, event, CUEV_LATEST), 0);
  EXPECT_THAT(cuev_event_block(event, CUEV_THREAD, 3, kPatience), is_failure(CUEV_PEER_LOST, "disk is full"));

  other = counter();
  EXPECT_C_OK(cuev_pollable_reset_to(pollable, other, 1));
  EXPECT_FALSE(becomes_readable(pollable, 0));
  EXPECT_C_OK(cuev_pollable_close(pollable));
  daemon.stop();
  EXPECT_EQ(cuev_event_share(other, token.data(), token.size()), CUEV_DAEMON_LOST);
}

TEST_F(CApiTest, AQueueCarriesPartsAndEnds) {
  const cuev_queue_options options{sizeof options, 0, 1, 0};
  auto* queue = result_of<cuev_queue>(cuev_queue_create, c, "queue", &options);
  auto* has_item = result_of<cuev_pollable>(cuev_queue_get_pollable, queue);
  const std::array<cuev_bytes, 2> parts{{{"head", 4, 0}, {nullptr, 0, 0}}};
  const cuev_bytes missing{nullptr, 1, 0};
  EXPECT_THAT(cuev_queue_put(queue, &missing, 1, nullptr, 0), is_refusal("null"));
  EXPECT_THAT(cuev_queue_put(queue, parts.data(), SIZE_MAX, nullptr, 0), is_refusal("parts"));
  EXPECT_FALSE(becomes_readable(has_item, 0));
  EXPECT_C_OK(cuev_queue_put(queue, parts.data(), 2, CUEV_THREAD, 0));
  EXPECT_EQ(cuev_queue_put(queue, parts.data(), 2, CUEV_THREAD, 0), CUEV_TIMEOUT);
  auto* has_room = result_of<cuev_pollable>(cuev_queue_put_pollable, queue);
  EXPECT_TRUE(becomes_readable(has_item));
  EXPECT_FALSE(becomes_readable(has_room, 0));
  EXPECT_THAT(cuev_queue_get(queue, 0, nullptr), is_refusal("place"));
  EXPECT_EQ(result_of<std::size_t>(cuev_queue_size, queue), 1);

  auto* item = result_of<cuev_item>(cuev_queue_get, queue, kPatience);
  std::string copy(4, ' ');
  cuev_bytes part{};
  EXPECT_EQ(result_of<std::size_t>(cuev_item_parts, item), 2);
  EXPECT_EQ(text_in(result_of<cuev_bytes>(cuev_item_part, item, 0U)), "head");
  EXPECT_EQ(cuev_item_part(item, 2, &part), CUEV_INVALID_ARGUMENT);
  EXPECT_THAT(cuev_item_copy(item, 0, copy.data(), 3, 0, nullptr), is_refusal("only 3"));
  EXPECT_C_OK(cuev_item_copy(item, 0, copy.data(), 4, 0, nullptr));
  EXPECT_EQ(copy, "head");
  EXPECT_C_OK(cuev_item_release(item, CUEV_THREAD));
  EXPECT_THAT(cuev_item_close(item), is_refusal("closed"));
  EXPECT_TRUE(becomes_readable(has_room));
  EXPECT_C_OK(cuev_queue_finish(queue));
  EXPECT_TRUE(becomes_readable(result_of<cuev_pollable>(cuev_queue_next_pollable, queue)));
  EXPECT_EQ(cuev_queue_next(queue, kPatience, &item), CUEV_END_OF_STREAM);
}

class CApiModeTest : public ModeTest {
 protected:
  static int device() { return on_gpu() ? 0 : CUEV_HOST; }
  static cuev_stream in_c(const TestStream& stream) { return on_gpu() ? stream.get() : CUEV_THREAD; }

  cuev_client c = connect_in_c(daemon);
};
CUEV_IN_EVERY_MODE(CApiModeTest);

TEST_P(CApiModeTest, AWaitSeesTheDataBeforeTheRecord) {
  auto* ready = GetParam() == Mode::Ipc ? result_of<cuev_event>(cuev_event_create, c, "ready", 0, nullptr)
                                        : result_of<cuev_event>(cuev_counter_create, c, "ready", nullptr);
  result_of<cuev_buffer>(cuev_buffer_create, c, "memory", 8U, device(), nullptr);
  const auto memory = [&] {
    void* data = nullptr;
    std::size_t size = 0;
    auto* buffer = result_of<cuev_buffer>(cuev_buffer_open, c, "memory", kPatience, nullptr);
    EXPECT_EQ(result_of<int>(cuev_buffer_data, buffer, &data, &size) != 0, on_gpu());
    EXPECT_EQ(size, 8);
    return data;
  };
  const Signal gate;
  auto recorder = fork_process([&] {
    auto stream = make_stream();
    void* data = memory();
    stream.hold_until(gate);
    stream.store(data, 42);
    EXPECT_C_OK(cuev_event_record(ready, in_c(stream), kPatience, nullptr));
    stream.finish();
  });
  in_process([&] {
    auto stream = make_stream();
    const void* data = memory();
    if (!on_gpu()) gate.raise();
    EXPECT_C_OK(cuev_event_block(ready, in_c(stream), 1, kPatience));
    const std::uint64_t& value = stream.load(data);
    if (on_gpu()) EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
    EXPECT_EQ(value, 42);
  });
  recorder.expect_success();
}

TEST_P(CApiModeTest, AChannelCarriesDataAndMetadataToItsEnd) {
  const cuev_channel_options options{sizeof options, GetParam() == Mode::Ipc ? CUEV_IPC : 0U, 2, 4};
  auto* channel = result_of<cuev_channel>(cuev_channel_create, c, "channel", 8U, device(), &options);
  const Signal joined;
  auto sender = fork_process([&] {
    auto stream = make_stream();
    auto* producer = result_of<cuev_producer>(cuev_channel_producer, channel);
    joined.await();
    for (std::uint64_t number = 1; number <= 5; ++number) {
      auto* slot = result_of<cuev_slot>(cuev_producer_acquire, producer, in_c(stream), kPatience);
      void* data = nullptr;
      std::size_t size = 0;
      EXPECT_C_OK(cuev_slot_data(slot, &data, &size, nullptr));
      stream.store(data, number);
      EXPECT_EQ(cuev_slot_publish(slot, in_c(stream), size + 1, nullptr, 0), CUEV_INVALID_ARGUMENT);
      EXPECT_THAT(cuev_slot_publish(slot, in_c(stream), size, nullptr, 1), is_refusal("metadata"));
      EXPECT_C_OK(cuev_slot_publish(slot, in_c(stream), size, "meta", 4));
      EXPECT_THAT(cuev_slot_close(slot), is_refusal("closed"));
    }
    EXPECT_C_OK(cuev_producer_wait_for_delivery(producer, kPatience));
    EXPECT_C_OK(cuev_producer_close(producer));
  });
  in_process([&] {
    auto stream = make_stream();
    auto* consumer = result_of<cuev_consumer>(cuev_channel_consumer, channel);
    cuev_message message = nullptr;
    EXPECT_EQ(cuev_consumer_receive(consumer, in_c(stream), 0, &message), CUEV_TIMEOUT);
    joined.raise();
    EXPECT_TRUE(becomes_readable(result_of<cuev_pollable>(cuev_consumer_pollable, consumer, in_c(stream))));
    for (std::uint64_t number = 1; number <= 5; ++number) {
      EXPECT_C_OK(cuev_consumer_receive(consumer, in_c(stream), kPatience, &message));
      const auto data = result_of<cuev_bytes>(cuev_message_data, message);
      const std::uint64_t& value = stream.load(data.data);
      EXPECT_EQ(std::pair(data.size, data.on_gpu != 0), std::pair(sizeof value, on_gpu()));
      EXPECT_EQ(text_in(result_of<cuev_bytes>(cuev_message_metadata, message)), "meta");
      EXPECT_EQ(result_of<std::uint64_t>(cuev_message_ticket, message), number);
      EXPECT_C_OK(cuev_message_release(message, in_c(stream)));
      stream.finish();
      EXPECT_EQ(value, number);
    }
    EXPECT_EQ(cuev_consumer_receive(consumer, in_c(stream), kPatience, &message), CUEV_END_OF_STREAM);
  });
  sender.expect_success();
}

class CudaCApiTest : public CudaTest {};

TEST_F(CudaCApiTest, LocalEventsOrderAndTimeStreams) {
  in_process([&] {
    TestStream first(0);
    const TestStream second(0);
    const Signal gate;
    const cuev_options timing = with_flags(CUEV_TIMING);
    auto* start = result_of<cuev_local_event>(cuev_local_event_create, &timing);
    auto* end = result_of<cuev_local_event>(cuev_local_event_create, &timing);
    double milliseconds = 0;
    EXPECT_THAT(cuev_local_event_record(start, CUEV_THREAD), is_refusal("CUEV_THREAD"));
    EXPECT_C_OK(cuev_local_event_record(start, first.get()));
    first.hold_until(gate);
    EXPECT_C_OK(cuev_local_event_record(end, first.get()));
    EXPECT_C_OK(cuev_local_event_block(end, second.get()));
    EXPECT_TRUE(second.is_held_up());
    EXPECT_EQ(result_of<int>(cuev_local_event_query, end), 0);
    EXPECT_EQ(cuev_local_event_elapsed(start, end, &milliseconds), CUEV_NOT_COMPLETE);
    gate.raise();
    EXPECT_C_OK(cuev_local_event_synchronize(end, kPatience));
    EXPECT_GT(result_of<double>(cuev_local_event_elapsed, start, end), 0);

    auto* shared = result_of<cuev_event>(cuev_event_create, connect_in_c(daemon), nullptr, 0, nullptr);
    const auto handle = result_of<cuev_ipc_handle>(cuev_event_ipc_handle, shared);
    EXPECT_EQ(result_of<int>(cuev_local_event_query,
                             result_of<cuev_local_event>(cuev_local_event_open, 0, &handle)),
              1);
  });
}

}  // namespace
}  // namespace cuev::test
