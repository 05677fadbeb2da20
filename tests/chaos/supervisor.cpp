#include "tests/chaos/supervisor.hpp"

#include <csignal>
#include <cuev/cuev.hpp>
#include <fstream>
#include <thread>

#include "driver/context.hpp"
#include "driver/files.hpp"
#include "support/format.hpp"
#include "tests/chaos/actor.hpp"

namespace cuev::chaos {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongTimeout = 60s;
// Few enough for slots to be reused many times.
constexpr std::size_t kMaxEvents = 1024;
constexpr std::uint64_t kKillsPerEnding = 30;
constexpr double kMebibyte = 1 << 20;
constexpr double kMostGrowthMib = 8;

[[noreturn]] void fail(const std::string& why) { throw std::runtime_error(why); }

bool is_excused(std::size_t part, int code) {
  return code == kStuckAndTold || (code == peer_lost_exit_status && kCast.at(part).never_asks);
}

}  // namespace

Supervisor::Supervisor(Mode mode, std::uint64_t seed)
    : stage_{mode, folder_ / "socket", *board_}, random_(seed) {}

Supervisor::~Supervisor() {
  daemon_.reset();
  for (const pid_t pid : daemons_) driver::remove_files_of(pid);
}

void Supervisor::start_daemon() {
  daemon_.emplace([&]() -> int {
    support::exec({support::beside_this_program("cuevd"), "--socket", stage_.socket, "--max-events",
                   std::to_string(kMaxEvents), "--log-level", "error"});
  });
  daemons_.push_back(daemon_->pid());
}

void Supervisor::stop_daemon() {
  daemon_->signal(SIGTERM);
  if (daemon_->wait(support::Deadline(kLongTimeout)) != 0) fail("the daemon did not stop cleanly");
  for (const pid_t pid : daemons_) {
    if (!driver::files_of(pid).empty()) fail(support::format("a file of daemon {} is left in /dev/shm", pid));
  }
}

void Supervisor::start_actor(std::size_t part) {
  const std::uint64_t seed = random_();
  actors_.at(part).emplace([&] { return play(stage_, part, seed); });
}

void Supervisor::pass_time(std::chrono::microseconds length) {
  const support::Deadline end(length);
  do {
    std::this_thread::sleep_for(end.left(500us));
    ++board_->clock;
  } while (!end.passed());
}

void Supervisor::await(const char* what, const std::function<bool()>& condition) {
  for (const support::Deadline deadline(kLongTimeout); !condition(); pass_time(500us)) {
    if (deadline.passed()) fail(support::format("gave up waiting for {} after {} kills", what, kills_));
  }
}

void Supervisor::check_exits() {
  const support::Deadline now(0s);
  if (const auto code = daemon_->wait(now))
    fail(support::format("the daemon ended by itself with {}", *code));
  for (std::size_t part = 0; part < kCast.size(); ++part) {
    const auto code = actors_.at(part) ? actors_.at(part)->wait(now) : std::nullopt;
    if (!code) continue;
    if (!is_excused(part, *code) && (*code != 0 || board_->finish == 0))
      fail(support::format("the {} failed with {}", kCast.at(part).name, *code));
    stuck_and_told_ += *code == kStuckAndTold ? 1U : 0U;
    ended_ += *code == peer_lost_exit_status ? 1U : 0U;
    actors_.at(part).reset();
    if (board_->finish == 0) start_actor(part);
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
    pass_time(std::chrono::microseconds(random_() % 3000));
    check_exits();
    const std::size_t part = random_() % (kCast.size() + 1);
    const bool is_daemon = part == kCast.size();
    Process& victim = is_daemon ? daemon_ : actors_.at(part);
    if (random_() % 5 == 0 || (is_daemon ? spare_the_daemon : kCast.at(part).immortal)) {
      victim->signal(SIGSTOP);
      ++stops_;
      continue;
    }
    kill(victim, part);
    ++kills_;
    daemon_kills_ += is_daemon ? 1U : 0U;
    is_daemon ? start_daemon() : start_actor(part);
  }
  pass_time(std::chrono::microseconds(random_() % 3000));
  daemon_->signal(SIGCONT);
  for (const Process& actor : actors_) actor->signal(SIGCONT);
}

// Each actor must get through new work before the next kill, which would otherwise hide its hang.
void Supervisor::require_progress() {
  const auto start = support::Clock::now();
  std::array<std::uint64_t, kCast.size()> before{};
  std::copy(board_->checked.begin(), board_->checked.end(), before.begin());
  for (std::size_t part = 0; part < kCast.size(); ++part) {
    // It takes seconds for cuev to end one that never asks, so most are replaced before that.
    bool may_replace = kCast.at(part).never_asks && ended_ > kills_ / kKillsPerEnding;
    await(kCast.at(part).name, [&, time_to_go_wrong = support::Deadline(300ms)] {
      check_exits();
      if (time_to_go_wrong.passed() && std::exchange(may_replace, false)) {
        kill(actors_.at(part), part);
        start_actor(part);
        ++replaced_;
      }
      return board_->checked.at(part) > before.at(part) + 1;  // one may have been under way
    });
  }
  longest_recovery_ = std::max<std::chrono::nanoseconds>(longest_recovery_, support::Clock::now() - start);
}

void Supervisor::dismiss_actors() {
  board_->finish = 1;
  await("the actors to finish", [&] {
    check_exits();
    return std::none_of(actors_.begin(), actors_.end(),
                        [](const Process& actor) { return actor.has_value(); });
  });
}

bool Supervisor::in_child(const std::function<void()>& body) {
  support::ChildProcess child([&] {
    try {
      body();
      return 0;
    } catch (const LimitExceeded&) {
      return 2;
    }
  });
  const auto code = child.wait(support::Deadline(kLongTimeout));
  if (code != 0 && code != 2) fail("a check could not be made");
  return code == 0;
}

// Whether every slot is free. It also makes the daemon open all that it keeps for the GPU.
bool Supervisor::fill_the_table() {
  return in_child([&] {
    const auto client = Client::connect({.socket = stage_.socket});
    if (stage_.mode != Mode::host) client.create_buffer({}, 8, Device::ordinal(0)).close();
    if (stage_.mode == Mode::ipc) client.create_event().close();
    for (std::vector<SharedEvent> all; all.size() < kMaxEvents;) all.push_back(client.create_counter());
  });
}

Supervisor::Usage Supervisor::daemon_usage() const {
  const std::string folder = support::format("/proc/{}", daemon_->pid());
  double all_pages = 0;
  double resident_pages = 0;
  std::ifstream(folder + "/statm") >> all_pages >> resident_pages;
  return {static_cast<std::size_t>(std::distance(std::filesystem::directory_iterator(folder + "/fd"), {})),
          resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE)) / kMebibyte};
}

double Supervisor::free_gpu_mib() {
  if (stage_.mode == Mode::host) return 0;
  const support::Shared<std::size_t> free;
  in_child([&] {
    driver::start();
    const driver::PrimaryContext context(0);
    const driver::ContextScope scope(context.get());
    std::size_t total = 0;
    driver::cuda().mem_get_info(&*free, &total);
  });
  return static_cast<double>(*free) / kMebibyte;
}

std::string Supervisor::run(std::uint64_t kills) {
  const auto start = support::Clock::now();
  start_daemon();
  fill_the_table();
  pass_time(200ms);  // for the daemon to see that child go
  const Usage before = daemon_usage();
  const double gpu_before = free_gpu_mib();

  for (std::size_t part = 0; part < kCast.size(); ++part) start_actor(part);
  // The last daemon lives through a third of the kills, so that its leaks add up.
  for (require_progress(); kills_ < kills; require_progress()) strike(3 * kills_ >= 2 * kills);
  dismiss_actors();

  await("every slot to come back", [&] { return fill_the_table(); });
  await("the daemon's descriptors to come back",
        [&] { return daemon_usage().descriptors <= before.descriptors; });
  const Usage after = daemon_usage();
  const double gpu_after = free_gpu_mib();
  stop_daemon();

  std::uint64_t checked = 0;
  for (const Count& count : board_->checked) checked += count;
  std::string report = support::format(
      "{} kills ({} of the daemon) and {} stops in {:.1f} s\n"
      "{} tickets and messages checked; {} PeerLost, {} DaemonLost, {} stuck ipc streams, each told\n"
      "of those that never ask, {} were ended by cuev and {} replaced while held back\n"
      "longest until everyone was at work again: {:.1f} ms\n"
      "daemon before and after: {} and {} descriptors, {:.1f} and {:.1f} MiB; all {} slots are free\n",
      kills_, daemon_kills_, stops_, support::seconds(support::Clock::now() - start), checked,
      board_->peer_lost.load(), board_->daemon_lost.load(), stuck_and_told_, ended_, replaced_,
      support::seconds(longest_recovery_) * 1000, before.descriptors, after.descriptors, before.resident_mib,
      after.resident_mib, kMaxEvents);
  if (stage_.mode != Mode::host)
    report += support::format("GPU memory not given back: {:g} MiB\n", gpu_before - gpu_after);
#ifndef CUEV_SANITIZED  // a sanitizer keeps freed memory
  if (after.resident_mib > before.resident_mib + kMostGrowthMib) fail(report + "the daemon has grown");
#endif
  if (gpu_after < gpu_before - kMostGrowthMib)
    fail(report + "GPU memory is missing, unless another program took it");
  return report;
}

}  // namespace cuev::chaos
