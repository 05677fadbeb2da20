#include "tests/chaos/queue_supervisor.hpp"

#include <csignal>
#include <random>

#include "tests/chaos/queue_actor.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

// An item whose GPU data is pending has a place, so a stopped producer may keep a batch of them.
constexpr std::size_t kBoundedItems = kQueueBatch + 2;
// Never killed, so that whatever it leaks adds up.
constexpr std::size_t kLastingConsumer = kQueueParts - 1;
constexpr std::size_t kNobody = kQueueParts;

std::string name_of_part(std::size_t part) {
  return part < kQueueProducers ? support::format("producer {}", part)
                                : support::format("consumer {}", part - kQueueProducers);
}

class QueueSupervisor {
 public:
  QueueSupervisor(Testbed& testbed, std::mt19937_64& random, std::size_t max_items)
      : testbed_(testbed), random_(random), stage_{testbed.stage(), max_items, *board_} {}
  QueueSupervisor(const QueueSupervisor&) = delete;
  QueueSupervisor& operator=(const QueueSupervisor&) = delete;
  ~QueueSupervisor();

  std::string run(std::uint64_t kills);

 private:
  void start_actor(std::size_t part);
  void check_exits();
  void pass_a_moment() { testbed_.pass_time(std::chrono::microseconds(random_() % 3000)); }
  void kill(std::size_t part);
  void strike();
  void require_progress(std::size_t stopped = kNobody);
  void audit_after_strike();
  void audit_up_to(std::uint64_t last_id);
  void kill_every_producer();

  Testbed& testbed_;
  std::mt19937_64& random_;
  support::Shared<QueueBoard> board_;
  QueueStage stage_;
  std::array<Process, kQueueParts> actors_;
  std::uint64_t audited_ = 0;   // an id
  std::uint64_t may_lose_ = 0;  // since the last audit
  std::uint64_t lost_ = 0;
  std::uint64_t stops_ = 0;
};

// After a failure, or those who are killed last would bury it under reports of their lost peers.
QueueSupervisor::~QueueSupervisor() {
  for (const Process& actor : actors_) {
    if (actor) actor->signal(SIGSTOP);
  }
}

void QueueSupervisor::start_actor(std::size_t part) {
  const std::uint64_t seed = random_();
  actors_.at(part).emplace([&] { return play_queue(stage_, part, seed); });
}

void QueueSupervisor::check_exits() {
  testbed_.check_daemon();
  for (std::size_t part = 0; part < kQueueParts; ++part) {
    const auto code = actors_.at(part) ? actors_.at(part)->wait(support::Deadline(0s)) : std::nullopt;
    if (!code) continue;
    require(*code == 0, "{} failed with {}", name_of_part(part), *code);
    actors_.at(part).reset();
  }
}

void QueueSupervisor::kill(std::size_t part) {
  Process& victim = actors_.at(part);
  victim->kill();
  const int code = victim->wait(support::Deadline(0s)).value_or(-1);
  require(code == 128 + SIGKILL, "{} had failed with {}", name_of_part(part), code);
  victim.reset();
  may_lose_ += board_->taking.at(part).exchange(0);
  testbed_.count_kill();
}

// One actor stays stopped through a few kills, which may include its own, and until the others have
// recovered. One producer is spared, so that no PeerLost is due.
void QueueSupervisor::strike() {
  const std::size_t spared = random_() % kQueueProducers;
  std::size_t stopped = random_() % kQueueParts;
  pass_a_moment();
  actors_.at(stopped)->signal(SIGSTOP);
  ++stops_;
  for (std::uint64_t blows = 1 + random_() % 4; blows > 0; --blows) {
    const std::size_t part = random_() % kQueueParts;
    if (part == spared || part == kLastingConsumer) continue;
    pass_a_moment();
    kill(part);
    start_actor(part);
    if (part == stopped) stopped = kNobody;
  }
  require_progress(stopped);
  if (stopped != kNobody) actors_.at(stopped)->signal(SIGCONT);
}

// Each must send or check an item that has yet to be begun.
void QueueSupervisor::require_progress(std::size_t stopped) {
  const std::uint64_t last_id = board_->ledger.last_id();
  const std::string meanwhile =
      stopped == kNobody ? "" : support::format(", with {} stopped,", name_of_part(stopped));
  for (std::size_t part = 0; part < kQueueParts; ++part) {
    if (part == stopped) continue;
    testbed_.await(name_of_part(part) + meanwhile, [&] {
      check_exits();
      return board_->newest.at(part) > last_id;
    });
  }
}

// After one round of progress, every put up to `last_id` is over. Items go oldest first, so after another,
// those have been taken and noted. An audit after each strike keeps one kill from excusing a later loss.
void QueueSupervisor::audit_after_strike() {
  const std::uint64_t last_id = board_->ledger.last_id();
  require_progress();
  require_progress();
  audit_up_to(last_id);
}

void QueueSupervisor::audit_up_to(std::uint64_t last_id) {
  std::uint64_t missing = 0;
  while (audited_ < last_id) missing += board_->ledger.is_missing(++audited_) ? 1U : 0U;
  require(missing <= may_lose_, "{} items are lost or overtaken, and killed consumers had taken at most {}",
          missing, may_lose_);
  lost_ += missing;
  may_lose_ = 0;
}

// The consumers are stopped meanwhile, so that they find items whose producers are dead.
void QueueSupervisor::kill_every_producer() {
  board_->no_producer_is_spared = 1;
  for (std::size_t part = kQueueProducers; part < kQueueParts; ++part) actors_.at(part)->signal(SIGSTOP);
  for (std::size_t part = 0; part < kQueueProducers; ++part) {
    pass_a_moment();
    kill(part);
  }
  for (std::size_t part = kQueueProducers; part < kQueueParts; ++part) actors_.at(part)->signal(SIGCONT);
  testbed_.await("the consumers to get PeerLost", [&] {
    check_exits();
    return std::ranges::none_of(actors_, [](const Process& actor) { return actor.has_value(); });
  });
  audit_up_to(board_->ledger.last_id());
}

std::string QueueSupervisor::run(std::uint64_t kills) {
  const auto start = support::Clock::now();
  const std::uint64_t earlier_kills = testbed_.kills();
  for (std::size_t part = 0; part < kQueueParts; ++part) start_actor(part);
  require_progress();
  for (; testbed_.kills() - earlier_kills + kQueueProducers < kills; audit_after_strike()) strike();
  kill_every_producer();
  return support::format(
      "{} queue: {} kills and {} stops in {:.1f} s; {} items checked, {} lost with killed consumers\n",
      stage_.max_items != 0 ? "bounded" : "unbounded", testbed_.kills() - earlier_kills, stops_,
      support::seconds(support::Clock::now() - start), board_->checked.load(), lost_);
}

}  // namespace

std::string strike_queues(Testbed& testbed, std::uint64_t seed, std::uint64_t kills) {
  std::mt19937_64 random(seed);
  const std::string report = QueueSupervisor(testbed, random, kBoundedItems).run(kills / 2);
  return report + QueueSupervisor(testbed, random, 0).run(kills - kills / 2);
}

}  // namespace cuev::chaos
