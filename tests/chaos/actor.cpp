#include "tests/chaos/actor.hpp"

#include <random>
#include <thread>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tests/chaos/actor_stream.hpp"
#include "tests/chaos/checks.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMessageWords = 32;
constexpr std::size_t kMessageBytes = kMessageWords * sizeof(std::uint64_t);
constexpr std::uint64_t kRecordsAhead = 4;
// Channels are slow on a busy machine, and after the daemon's death a new consumer waits for the next round.
constexpr auto kLongestRound = 1s;

std::uint64_t payload(std::uint64_t round, Ticket ticket) { return round << 32 | ticket.value(); }

class Actor {
 public:
  Actor(const Stage& stage, std::size_t part, std::uint64_t seed)
      : stage_(stage), board_(stage.board), part_(part), random_(seed), stream_(stage) {}

  void play();

 private:
  void play_round();
  void lead();
  void record(const SharedEvent& event, const SharedBuffer& counts, std::size_t own);
  void wait(const SharedEvent& event, const SharedBuffer& counts);
  [[nodiscard]] Channel create_channel(std::uint64_t round, ChannelMode mode);
  void fill_and_publish(Slot slot, std::uint64_t value);
  void check_and_release(const Channel& channel, std::uint64_t round, Message message);
  void produce();
  void consume();
  void produce_latest();
  [[nodiscard]] Message receive_latest(const Channel& channel, const Consumer& consumer,
                                       Ticket previous) const;
  void consume_latest();
  void finish_work(const std::function<void()>& ask_for_news);

  [[nodiscard]] bool on_gpu() const { return stage_.mode != Mode::host; }
  [[nodiscard]] bool asks() const { return !kCast.at(part_).never_asks; }
  std::uint64_t round_length() { return 1 + random_() % (on_gpu() ? 60 : 20'000); }
  void count_one() { ++board_.checked.at(part_); }

  const Stage& stage_;
  Board& board_;
  std::size_t part_;
  std::mt19937_64 random_;
  ActorStream stream_;
  Client client_ = Client::connect({.socket = stage_.socket});
};

// A call with no time to wait gives the daemon a second, and a crowded machine can hold that up for longer.
// The supervisor notices one that never answers.
template <class Open>
auto until_answered(const Open& open) {
  for (;;) {
    try {
      return open();
    } catch (const TimeoutError&) {
      // Expected: see above.
    }
  }
}

std::optional<Slot> acquire_at_once(const Producer& producer, StreamOrHost stream) {
  for (;;) {
    const support::Deadline daemons_second(1s);
    if (auto slot = producer.try_acquire(stream); slot || !daemons_second.passed()) return slot;
  }
}

void Actor::play() {
  while (board_.finish == 0) {
    try {
      play_round();
    } catch (const PeerLost&) {
      ++board_.peer_lost;
    } catch (const DaemonLost&) {
      ++board_.daemon_lost;
    } catch (const Closed&) {
      // Expected: the round is over.
    } catch (const NotFound&) {
      // Expected: the next has not begun.
    }
    // Only the driver's limit on `ipc` events excuses a stream that never finishes. In `latest` mode no
    // stream waits for another's.
    const bool may_stick = stage_.mode == Mode::ipc && kCast.at(part_).role < Role::latest_producer;
    const support::Deadline patience(500ms);
    if (!stream_.finish([&] { return may_stick && patience.passed(); })) ::_exit(kStuckAndTold);
    std::this_thread::sleep_for(200us);
  }
  expect_no_leak();
}

void Actor::play_round() {
  const Role role = kCast.at(part_).role;
  if (role == Role::leader) return lead();
  if (role == Role::producer) return produce();
  if (role == Role::consumer) return consume();
  if (role == Role::latest_producer) return produce_latest();
  if (role == Role::latest_consumer) return consume_latest();
  const std::uint64_t round = board_.event_round;
  const auto event =
      until_answered([&] { return client_.open_event(support::format("event/{}", round), 0s); });
  const auto counts =
      until_answered([&] { return client_.open_buffer(support::format("counts/{}", round), 0s); });
  if (role == Role::follower) return record(event, counts, 1);
  wait(event, counts);
}

// A stream may be held up for good only if asking gives an error.
void Actor::finish_work(const std::function<void()>& ask_for_news) {
  static_cast<void>(stream_.finish([&] {
    if (asks()) ask_for_news();
    return false;
  }));
}

void Actor::lead() {
  const std::uint64_t round = ++board_.last_round;
  const std::string name = support::format("event/{}", round);
  const auto event = stage_.mode == Mode::ipc ? client_.create_event(name, {.recorder = true})
                                              : client_.create_counter(name, {.recorder = true});
  const auto counts = on_gpu()
                          ? client_.create_buffer(support::format("counts/{}", round), 16, Device::current())
                          : client_.create_buffer(support::format("counts/{}", round), 16, host);
  board_.event_round = round;
  record(event, counts, 0);
}

// Each recorder counts a record before it makes it, so the counts add up to at least any completed ticket.
void Actor::record(const SharedEvent& event, const SharedBuffer& counts, std::size_t own) {
  auto* const count = static_cast<std::uint64_t*>(counts.data()) + own;
  const auto& earlier = stream_.load(count);
  finish_work([] {});
  for (std::uint64_t made = earlier + 1, last = made + round_length(); made <= last; ++made) {
    stream_.dawdle();
    stream_.store(count, made);
    const Ticket ticket = stream_.record(event);
    if (made % kRecordsAhead != 0 && made != last) continue;
    event.synchronize(ticket);
    count_one();
  }
}

void Actor::wait(const SharedEvent& event, const SharedBuffer& counts) {
  const auto* const words = static_cast<const std::uint64_t*>(counts.data());
  for (Ticket passed{0}, good{0};;) {
    const Ticket wanted = std::max(passed.next(), event.issued());
    try {
      stream_.block(event, wanted);
      const auto& first = stream_.load(words);
      const auto& second = stream_.load(words + 1);
      // The driver waits for an `ipc` event's newest record.
      finish_work(
          [&] { static_cast<void>(event.query(stage_.mode == Mode::ipc ? event.issued().next() : wanted)); });
      if (asks()) event.synchronize(wanted);
      require(first + second >= wanted.value(), "ticket {} of {} succeeded after only {} writes",
              wanted.value(), event.name(), first + second);
    } catch (const Error&) {
      require(event.completed() >= good, "ticket {} of {} had completed, but went bad", good.value(),
              event.name());
      throw;
    }
    passed = wanted;
    // A dying recorder's GPU may complete a ticket between a break and the closing of the gates. A stream
    // then passes it, with the right data, although no call ever reports it as completed.
    good = asks() ? wanted : std::min(wanted, event.completed());
    count_one();
  }
}

Channel Actor::create_channel(std::uint64_t round, ChannelMode mode) {
  const std::string name = support::format("channel/{}", round);
  const ChannelOptions options{.slots = mode == ChannelMode::latest ? 3 + random_() % 3 : 1 + random_() % 8,
                               .kind = stage_.mode == Mode::ipc ? EventKind::ipc : EventKind::counter,
                               .mode = mode};
  return on_gpu() ? client_.create_channel(name, kMessageBytes, Device::current(), options)
                  : client_.create_channel(name, kMessageBytes, host, options);
}

void Actor::fill_and_publish(Slot slot, std::uint64_t value) {
  auto* const words = static_cast<std::uint64_t*>(slot.data());
  stream_.store(words, value);
  stream_.dawdle();
  stream_.store(words + kMessageWords - 1, value);
  slot.publish(stream_.where(), kMessageBytes);
}

void Actor::check_and_release(const Channel& channel, std::uint64_t round, Message message) {
  const Ticket ticket = message.ticket();
  const auto* const words = static_cast<const std::uint64_t*>(message.data());
  const auto& last = stream_.load(words + kMessageWords - 1);
  stream_.dawdle();
  const auto& first = stream_.load(words);
  message.release(stream_.where());
  finish_work([&] {
    try {
      channel.synchronize(stage_.mode == Mode::ipc ? channel.published() : ticket, 0s);
    } catch (const TimeoutError&) {
      return;
    }
  });
  if (asks()) channel.synchronize(ticket);
  require(first == payload(round, ticket) && last == first, "message {} of {} has wrong data", ticket.value(),
          channel.name());
}

void Actor::produce() {
  const std::uint64_t round = ++board_.last_round;
  const auto channel = create_channel(round, ChannelMode::queue);
  const auto producer = channel.producer();
  board_.channel_round = round;
  const InterruptScope until_finish([&] {
    if (board_.finish != 0) throw Closed("the run is over");
  });
  producer.wait_for_consumers(1);
  const support::Deadline end_of_round(kLongestRound);
  for (Ticket ticket{1}, last{round_length()}; ticket <= last; ticket = ticket.next()) {
    fill_and_publish(producer.acquire(stream_.where()), payload(round, ticket));
    if (ticket.value() % kRecordsAhead != 0 && ticket != last) continue;
    channel.synchronize(ticket);
    count_one();
    if (end_of_round.passed()) return;
  }
}

void Actor::consume() {
  const std::uint64_t round = board_.channel_round;
  const auto channel =
      until_answered([&] { return client_.open_channel(support::format("channel/{}", round), 0s); });
  const auto consumer = channel.consumer();
  for (std::optional<Ticket> previous;;) {
    Message message = consumer.receive(stream_.where());
    const Ticket ticket = message.ticket();
    require(!previous || ticket == previous->next(), "message {} of {} is out of order", ticket.value(),
            channel.name());
    check_and_release(channel, round, std::move(message));
    previous = ticket;
    count_one();
  }
}

// With its own messages complete it must get a slot at once, whatever has become of the consumers.
void Actor::produce_latest() {
  const std::uint64_t round = ++board_.last_round;
  const auto channel = create_channel(round, ChannelMode::latest);
  const auto producer = channel.producer();
  board_.latest_round = round;
  const support::Deadline end_of_round(kLongestRound);
  for (Ticket ticket{1}, last{round_length()}; ticket <= last; ticket = ticket.next()) {
    const bool all_complete = ticket.value() % kRecordsAhead == 1;
    auto slot = all_complete ? acquire_at_once(producer, stream_.where()) : producer.acquire(stream_.where());
    require(slot.has_value(), "the producer of {} would wait for a consumer", channel.name());
    fill_and_publish(std::move(*slot), payload(round, ticket));
    if (ticket.value() % kRecordsAhead != 0 && ticket != last) continue;
    channel.synchronize(ticket);
    count_one();
    if (end_of_round.passed()) return;
    std::this_thread::yield();  // nothing else would make it leave its core
  }
}

bool is_complete(const Channel& channel, Ticket ticket) {
  try {
    channel.synchronize(ticket, 0s);
    return true;
  } catch (const Error&) {
    return false;
  }
}

Message Actor::receive_latest(const Channel& channel, const Consumer& consumer, Ticket previous) const {
  const Ticket published = channel.published();
  const Ticket least = std::max(previous.next(), is_complete(channel, published) ? published : previous);
  try {
    Message message = consumer.receive(stream_.where());
    require(message.ticket() >= least && is_complete(channel, message.ticket()),
            "message {} of {} is not the newest complete one", message.ticket().value(), channel.name());
    return message;
  } catch (const PeerLost&) {
    require(!is_complete(channel, previous.next()), "the last good message of {} is lost", channel.name());
    throw;
  }
}

void Actor::consume_latest() {
  const std::uint64_t round = board_.latest_round;
  const auto channel =
      until_answered([&] { return client_.open_channel(support::format("channel/{}", round), 0s); });
  const auto consumer = channel.consumer();
  for (Ticket previous{0};; count_one()) {
    Message message = receive_latest(channel, consumer, previous);
    previous = message.ticket();
    check_and_release(channel, round, std::move(message));
  }
}

}  // namespace

int play(const Stage& stage, std::size_t part, std::uint64_t seed) {
  Actor(stage, part, seed).play();
  return 0;
}

}  // namespace cuev::chaos
