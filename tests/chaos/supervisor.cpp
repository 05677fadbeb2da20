#include "tests/chaos/supervisor.hpp"

#include <csignal>
#include <cuev/cuev.hpp>

#include "support/format.hpp"
#include "tests/chaos/actor.hpp"
#include "tests/chaos/checks.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kKillsPerEnding = 30;

bool is_excused(std::size_t part, int code) {
  return code == kStuckAndTold || (code == peer_lost_exit_status && kCast.at(part).never_asks);
}

}  // namespace

void Supervisor::start_actor(std::size_t part) {
  const std::uint64_t seed = random_();
  actors_.at(part).emplace([&] { return play(testbed_.stage(), part, seed); });
}

void Supervisor::check_exits() {
  testbed_.check_daemon();
  const support::Deadline now(0s);
  for (std::size_t part = 0; part < kCast.size(); ++part) {
    const auto code = actors_.at(part) ? actors_.at(part)->wait(now) : std::nullopt;
    if (!code) continue;
    if (!is_excused(part, *code) && (*code != 0 || board_.finish == 0))
      fail(support::format("the {} failed with {}", kCast.at(part).name, *code));
    stuck_and_told_ += *code == kStuckAndTold ? 1U : 0U;
    ended_ += *code == peer_lost_exit_status ? 1U : 0U;
    actors_.at(part).reset();
    if (board_.finish == 0) start_actor(part);
  }
}

void Supervisor::kill(Process& victim, std::size_t part) {
  victim->kill();
  const int code = victim->wait(support::Deadline(0s)).value_or(-1);
  if (code != 128 + SIGKILL && (part == kCast.size() || !is_excused(part, code)))
    fail(support::format("process {} had failed with {}", victim->pid(), code));
}

// A few blows in a row, so that one often lands during the recovery from another.
void Supervisor::strike(bool spare_the_daemon) {
  for (std::uint64_t blows = 1 + random_() % 4; blows > 0; --blows) {
    testbed_.pass_time(std::chrono::microseconds(random_() % 3000));
    check_exits();
    const std::size_t part = random_() % (kCast.size() + 1);
    const bool is_daemon = part == kCast.size();
    Process& victim = is_daemon ? testbed_.daemon() : actors_.at(part);
    if (random_() % 5 == 0 || (is_daemon ? spare_the_daemon : kCast.at(part).immortal)) {
      victim->signal(SIGSTOP);
      ++stops_;
      continue;
    }
    kill(victim, part);
    testbed_.count_kill();
    daemon_kills_ += is_daemon ? 1U : 0U;
    is_daemon ? testbed_.start_daemon() : start_actor(part);
  }
  testbed_.pass_time(std::chrono::microseconds(random_() % 3000));
  testbed_.daemon()->signal(SIGCONT);
  for (const Process& actor : actors_) actor->signal(SIGCONT);
}

// Each actor must get through new work before the next kill, which would otherwise hide its hang.
void Supervisor::require_progress() {
  const auto start = support::Clock::now();
  std::array<std::uint64_t, kCast.size()> before{};
  std::copy(board_.checked.begin(), board_.checked.end(), before.begin());
  for (std::size_t part = 0; part < kCast.size(); ++part) {
    // It takes seconds for cuev to end one that never asks, so most are replaced before that.
    bool may_replace = kCast.at(part).never_asks && ended_ > testbed_.kills() / kKillsPerEnding;
    testbed_.await(kCast.at(part).name, [&, time_to_go_wrong = support::Deadline(300ms)] {
      check_exits();
      if (time_to_go_wrong.passed() && std::exchange(may_replace, false)) {
        kill(actors_.at(part), part);
        start_actor(part);
        ++replaced_;
      }
      return board_.checked.at(part) > before.at(part) + 1;  // one may have been under way
    });
  }
  longest_recovery_ = std::max<std::chrono::nanoseconds>(longest_recovery_, support::Clock::now() - start);
}

void Supervisor::dismiss_actors() {
  board_.finish = 1;
  testbed_.await("the actors to finish", [&] {
    check_exits();
    return std::none_of(actors_.begin(), actors_.end(),
                        [](const Process& actor) { return actor.has_value(); });
  });
}

std::string Supervisor::run(std::uint64_t kills) {
  const auto start = support::Clock::now();
  for (std::size_t part = 0; part < kCast.size(); ++part) start_actor(part);
  // The last daemon lives through a third of the kills, so that its leaks add up.
  for (require_progress(); testbed_.kills() < kills; require_progress())
    strike(3 * testbed_.kills() >= 2 * kills);
  dismiss_actors();

  std::uint64_t checked = 0;
  for (const Count& count : board_.checked) checked += count;
  return support::format(
      "{} kills ({} of the daemon) and {} stops in {:.1f} s\n"
      "{} tickets and messages checked; {} PeerLost, {} DaemonLost, {} stuck ipc streams, each told\n"
      "of those that never ask, {} were ended by cuev and {} replaced while held back\n"
      "longest until everyone was at work again: {:.1f} ms\n",
      testbed_.kills(), daemon_kills_, stops_, support::seconds(support::Clock::now() - start), checked,
      board_.peer_lost.load(), board_.daemon_lost.load(), stuck_and_told_, ended_, replaced_,
      support::seconds(longest_recovery_) * 1000);
}

}  // namespace cuev::chaos
