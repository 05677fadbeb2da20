// GPUs that a client can use and its daemon cannot.
#include "driver/gpus.hpp"
#include "proto/snapshot.hpp"
#include "tests/harness/detached.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {
namespace {

namespace fs = std::filesystem;
using testing::IsEmpty;
using testing::SizeIs;

// The daemon is in step 0, and sees no GPU.
class CudaHelperTest : public DetachedTest {
 protected:
  void SetUp() override {
    if (Device::count() == 0) GTEST_SKIP() << "there is no GPU";
    in_process([&] {
      connect_in_step(0, {{"CUDA_VISIBLE_DEVICES", ""}}).create_counter("anchor", {.keep = true}).close();
    });
  }

  void create_in_step(int step) {
    in_process([&] {
      const auto client = connect_in_step(step);
      client.create_event("event", {.keep = true}).close();
      client.create_buffer("memory", 4096, Device::ordinal(0), {.keep = true}).close();
      EXPECT_FALSE(driver::started()) << "it must still be able to fork";
    });
  }

  // Passes `value` from a new process to another, which is held up until it has been written.
  void expect_order(
      std::uint64_t value, const std::function<void()>& meanwhile = [] {}) {
    const Ticket ticket{look_in().open_event("event").issued().value() + 1};
    const Signal gate;
    const Signal blocked;
    auto producer = fork_process([&] {
      const auto memory = look_in().open_buffer("memory");
      TestStream stream(0);
      void* cell = memory.data();
      stream.hold_until(gate);
      stream.store(cell, value);
      stream.record(look_in().open_event("event"));
      stream.finish();
    });
    auto consumer = fork_process([&] {
      const auto memory = look_in().open_buffer("memory");
      TestStream stream(0);
      const void* cell = memory.data();
      stream.block(look_in().open_event("event"), ticket);
      const auto& seen = stream.load(cell);
      EXPECT_TRUE(stream.is_held_up());
      blocked.raise();
      stream.finish();
      EXPECT_EQ(seen, value);
    });
    blocked.await();
    meanwhile();
    gate.raise();
    producer.expect_success();
    consumer.expect_success();
  }

  static std::vector<pid_t> helpers() { return detached("--help-with"); }
};

TEST_F(CudaHelperTest, WhatItMakesOutlivesTheClientAndHasARealHandle) {
  create_in_step(0);
  ASSERT_THAT(helpers(), SizeIs(1));
  expect_order(42);
  in_process([&] {
    const auto event = look_in().open_event("event");
    const TestStream stream(0);
    CUevent raw = nullptr;
    driver::cuda().ipc_open_event_handle(&raw, event.ipc_handle());
    EXPECT_EQ(driver::cuda().event_query.unchecked(raw), CUDA_SUCCESS);
  });

  const pid_t helper = helpers().at(0);
  EXPECT_THAT(driver::files_of(helper), SizeIs(1));
  end_adopted(daemon_pid(), SIGTERM);
  end_adopted(helper, 0);
  EXPECT_THAT(driver::files_of(helper), IsEmpty());
  EXPECT_TRUE(fs::is_empty(fs::path(socket).parent_path()));
}

TEST_F(CudaHelperTest, WhatItMadeOutlivesItsStepAndTheNextOneCleansUp) {
  create_in_step(1);
  const pid_t first = helpers().at(0);
  expect_order(42, [] { end_step(1); });
  expect_order(43);
  EXPECT_THAT([&] { return look_in().open_event("event").ipc_handle(); },
              fails_with<InvalidArgument>("no CUDA handle", "still work"));

  EXPECT_THAT(driver::files_of(first), SizeIs(1));
  in_process([&] { EXPECT_NE(connect_in_step(2).create_event().ipc_handle(), IpcHandle{}); });
  EXPECT_THAT(driver::files_of(first), IsEmpty());
}

TEST_F(CudaHelperTest, AnEventWhoseRawHandleIsInUseBreaksWithIt) {
  create_in_step(1);
  const auto event = look_in().open_event("event");
  EXPECT_NE(event.ipc_handle(), IpcHandle{});
  end_step(1);
  EXPECT_THAT([&] { event.synchronize(Ticket{1}, kLongTimeout); },
              fails_with<PeerLost>("raw CUDA handle", "cuevd"));
}

using SimulatedHelperTest = CudaHelperTest;

TEST_F(SimulatedHelperTest, AWaiterThatHasTheHandleOpenStillWaitsForARecorderThatNeverCould) {
  create_in_step(1);
  const Signal opened;
  const Signal gate;
  auto waiter = fork_process([&] {
    const auto event = look_in().open_event("event");
    const TestStream stream(0);
    event.synchronize(stream.record(event), kLongTimeout);
    opened.raise();
    stream.block(event, Ticket{2});
    EXPECT_TRUE(stream.is_held_up());
    gate.raise();
    stream.finish();
  });
  opened.await();
  end_step(1, SIGTERM);
  fork_gated_recorder(look_in().open_event("event"), gate).expect_success();
  waiter.expect_success();
}

TEST_F(SimulatedHelperTest, AClientOfTheLastReleaseCountsAsUsingTheHandle) {
  create_in_step(1);
  in_process([&] {
    const auto client = connect_in_step(1);
    client.create_event("other", {.keep = true}).close();
  });
  RawClient old(socket);
  old.greet();
  old.send("{\"v\":1,\"id\":2,\"op\":\"open\",\"name\":\"event\"}\n");
  EXPECT_EQ(old.receive().value().needs(), 0);
  const auto event = look_in().open_event("event");
  end_step(1);
  EXPECT_THROW(event.synchronize(Ticket{1}, kLongTimeout), PeerLost);
  old.send("{\"v\":1,\"id\":3,\"op\":\"open\",\"name\":\"other\"}\n");
  EXPECT_EQ(old.receive().value().needs(), 2);
}

TEST_F(SimulatedHelperTest, ClosedEventsGoBackToIt) {
  in_process([&] {
    const auto client = connect_in_step(0);
    std::vector<SharedEvent> events;
    while (events.size() < 4096) events.push_back(client.create_event());
    EXPECT_THAT([&] { return client.create_event(); }, fails_with<LimitExceeded>("4096"));
    EXPECT_THAT([&] { return client.create_buffer({}, 1UL << 40, Device::ordinal(0)); },
                fails_with<LimitExceeded>("no room"));
    events.pop_back();
    events.push_back(client.create_event());
  });
}

TEST_F(SimulatedHelperTest, ACreateThatItDiesInGoesToTheNext) {
  create_in_step(1);
  const pid_t stopped = helpers().at(0);
  ::kill(stopped, SIGSTOP);
  await_stopped(stopped);
  auto creator =
      fork_process([&] { EXPECT_NE(connect_in_step(2).create_event().ipc_handle(), IpcHandle{}); });
  wait_until("the create to reach the helper", [&] {
    RawClient inspector(socket);
    inspector.send(proto::encode(proto::Request{1, proto::TakeSnapshot{}}));
    inspector.receive();
    return proto::read_snapshot(inspector.take_fd().get()).gpus.at(0).busy_ms > 0;
  });
  end_step(1);
  creator.expect_success();
}

TEST_F(SimulatedHelperTest, ItEndsWithItsDaemonAndASuccessorCarriesOn) {
  create_in_step(1);
  const pid_t helper = helpers().at(0);
  expect_order(42, [&] {
    end_step(0);
    end_adopted(helper, 0);
  });
  in_process([&] { EXPECT_NE(connect_in_step(2).create_event().ipc_handle(), IpcHandle{}); });
  expect_order(43);
}

TEST_F(SimulatedHelperTest, ItFindsTheGpuThoughTheVariableHasChangedSinceCudaStarted) {
  for (const auto& [gpu, mig] : {std::pair("0", std::optional<std::string>()), {"1", "1"}}) {
    in_process([&] {
      const auto client = connect_in_step(0, {{"CUDA_VISIBLE_DEVICES", gpu}, {"CUEV_SIM_MIG", mig}});
      const TestStream stream(0);
      test::apply({{"CUDA_VISIBLE_DEVICES", ""}});
      EXPECT_EQ(stream.record(client.create_event()), Ticket{1});
    });
  }
}

// How each of two ranks comes to see one GPU.
class SimulatedRanksTest : public DetachedTest, public testing::WithParamInterface<const char*> {
 protected:
  static Environment seeing_only(int gpu) {
    const std::string way = GetParam();
    const std::string number = std::to_string(gpu);
    if (way == "Cgroup") return {{"CUEV_SIM_CGROUP", number}, {"CUDA_VISIBLE_DEVICES", "0"}};
    if (way == "Mig") return {{"CUEV_SIM_MIG", "1"}, {"CUDA_VISIBLE_DEVICES", number}};
    return {{"SLURM_JOB_ID", "77"}, {"CUDA_VISIBLE_DEVICES", number}};
  }
};

TEST_P(SimulatedRanksTest, EachMakesChannelsOnItsOwnGpu) {
  std::vector<Child> tasks;
  for (const int task : {0, 1, 2, 3}) {
    tasks.push_back(fork_process([&] {
      const auto client = connect(seeing_only(task % 2));
      const auto channel = client.create_channel({}, 8, Device::ordinal(0), {.kind = EventKind::ipc});
      const auto consumer = channel.consumer();
      const auto producer = channel.producer();
      TestStream stream(0);
      auto slot = producer.acquire(stream.where(), kLongTimeout);
      stream.store(slot.data(), 42);
      slot.publish(stream.where(), 8);
      auto message = consumer.receive(stream.where(), kLongTimeout);
      const auto& seen = stream.load(message.data());
      message.release(stream.where());
      stream.finish();
      EXPECT_EQ(seen, 42);
      client.create_event(std::to_string(task), {.keep = true}).close();
    }));
  }
  for (auto& task : tasks) task.expect_success();
  EXPECT_NE(look_in().open_event("0").device(), look_in().open_event("1").device());
  wait_until("one helper", [] { return detached("--help-with").size() == 1; });
}

INSTANTIATE_TEST_SUITE_P(, SimulatedRanksTest, testing::Values("Variable", "Cgroup", "Mig"),
                         [](const auto& way) { return way.param; });

class SimulatedExclusiveModeTest : public DetachedTest {
 protected:
  Environment exclusive{{"CUEV_SIM_EXCLUSIVE", folder.path()}};
};

TEST_F(SimulatedExclusiveModeTest, TheGpuStaysItsUsersWhetherCudaStartsBeforeOrAfter) {
  for (const bool cuda_first : {false, true}) {
    in_process([&] {
      const auto client = connect(exclusive);
      if (cuda_first) lasting_stream();
      const auto memory = client.create_buffer({}, 4096, Device::ordinal(0));
      const auto event = client.create_event();
      TestStream stream(0);
      const auto& fresh = stream.load(memory.data());
      stream.store(memory.data(), 42);
      stream.block(event, stream.record(event));
      const auto again = client.open_buffer(memory.name());
      const auto& stored = stream.load(again.data());
      stream.finish();
      EXPECT_EQ(fresh, 0);
      EXPECT_EQ(stored, 42);
      EXPECT_THAT([&] { return event.ipc_handle(); }, fails_with<InvalidArgument>("exclusive-process mode"));
    });
  }
}

TEST_F(SimulatedExclusiveModeTest, AClientsOwnMpsServerLetsItHaveHandles) {
  in_process([&] {
    const auto client = connect(exclusive);
    test::apply({{"CUEV_SIM_MPS", "1"}});
    EXPECT_NE(client.create_event().ipc_handle(), IpcHandle{});
  });
}

// What a client does in that mode, which any real GPU can show.
using CudaSelfMadeTest = CudaTest;

TEST_F(CudaSelfMadeTest, ABufferThatAClientAllocatedOutlivesIt) {
  in_process([&] {
    const std::string gpu = Device::ordinal(0).uuid();
    const auto memory = driver::allocate_shareable(driver::find_gpu(gpu), 4096);
    RawClient raw(daemon.socket());
    raw.greet();
    proto::Request request{.id = 2,
                           .operation = proto::Create{.name = "memory",
                                                      .kind = proto::Kind::buffer,
                                                      .gpu = gpu,
                                                      .bytes = 4096,
                                                      .keep = true,
                                                      .self_made = true},
                           .has_fd = true};
    proto::send_some(raw.fd(), proto::encode(request), memory.get());
    EXPECT_EQ(raw.receive_as<proto::Failure>().type, "");
    request.id = 3;
    std::get<proto::Create>(request.operation).name = "with its descriptor lost";
    raw.send(proto::encode(request));
    EXPECT_EQ(raw.receive_as<proto::Failure>().type, "limit_exceeded");
  });
  in_process([&] {
    const auto memory = client.open_buffer("memory");
    TestStream stream(0);
    const auto& fresh = stream.load(memory.data());
    stream.store(memory.data(), 42);
    const auto& stored = stream.load(memory.data());
    stream.finish();
    EXPECT_EQ(fresh, 0);
    EXPECT_EQ(stored, 42);
  });
}

}  // namespace
}  // namespace cuev::test
