#include <ctime>
#include <iostream>
#include <set>

#include "support/format.hpp"
#include "tools/ctl/diagnosis.hpp"
#include "tools/ctl/output.hpp"

namespace cuev::ctl {
namespace {

constexpr std::size_t kDeepestIndent = 10;

std::string sentence_of(const Diagnosis& diagnosis) {
  const Wait& wait = *diagnosis.wait;
  return support::format(
      "{}{} has waited {}{} for {}: {}.", wait.by == Wait::By::stream ? "a stream of " : "",
      wait.process->describe(), duration_text(wait.seconds),
      wait.by == Wait::By::loop && wait.awaited.empty() ? ", in an event loop or wait_any," : "",
      diagnosis.awaited, diagnosis.reason);
}

std::string sentence_of(const Deadlock& deadlock) {
  std::string text = deadlock.certain ? "Deadlock: " : "Possible deadlock: ";
  for (const Process* process : deadlock.cycle)
    text += process->describe() + (process == deadlock.cycle.front() ? " waits for " : ", which waits for ");
  return support::format(
      "{}{}. Unless another thread{} records, only `cuevctl break NAME` or a kill ends it.", text,
      deadlock.cycle.size() == 1 ? "itself" : deadlock.cycle.front()->describe(),
      deadlock.certain ? "" : ", task or process");
}

Json pids_of(const std::vector<const Process*>& processes) {
  Json pids = Json::array();
  for (const Process* process : processes) pids.push_back(process->pid);
  return pids;
}

// Adds one daemon's waits to the report, each followed by those of the processes that hold it up.
class WaitChains {
 public:
  WaitChains(const SnapshotIndex& index, Json& report) : index_(index), report_(report) {
    for (const Wait& wait : index.waits()) diagnoses_.push_back(diagnose(index, wait));
    for (const Diagnosis& diagnosis : diagnoses_) by_process_[diagnosis.wait->process].push_back(&diagnosis);
  }

  void follow(const Process* process, std::size_t depth = 0, bool only_streams = false) {
    if (!only_streams) followed_.insert(process);
    for (const Diagnosis* diagnosis : by_process_[process]) {
      if ((only_streams && diagnosis->wait->by != Wait::By::stream) || !reported_.insert(diagnosis).second)
        continue;
      add(*diagnosis, depth);
      for (const Process* blocker : diagnosis->blockers)
        follow(blocker, depth + 1, diagnosis->blame == Diagnosis::Blame::stream);
    }
  }

  // WaitChains start at those whom nobody waits for, and what is left is in cycles.
  void follow_all() {
    std::set<const Process*> blockers;
    for (const Diagnosis& diagnosis : diagnoses_)
      blockers.insert(diagnosis.blockers.begin(), diagnosis.blockers.end());
    for (const Diagnosis& diagnosis : diagnoses_) {
      if (!blockers.contains(diagnosis.wait->process)) follow(diagnosis.wait->process);
    }
    for (const Diagnosis& diagnosis : diagnoses_) follow(diagnosis.wait->process);
  }

  void add_deadlocks() {
    for (const Deadlock& deadlock : find_deadlocks(diagnoses_)) {
      if (!followed_.contains(deadlock.cycle.front())) continue;
      report_["deadlocks"].push_back({{"pids", pids_of(deadlock.cycle)},
                                      {"certain", deadlock.certain},
                                      {"text", sentence_of(deadlock)},
                                      {"socket", index_.socket()}});
    }
  }

 private:
  void add(const Diagnosis& diagnosis, std::size_t depth) {
    const Wait& wait = *diagnosis.wait;
    const Object* object = wait.event != nullptr ? &index_.owner_of(*wait.event) : nullptr;
    const bool has_ticket = object != nullptr && wait.subject == proto::Subject::ticket &&
                            (object == wait.event || wait.event->is_ready);
    report_["waits"].push_back({{"pid", wait.process->pid},
                                {"program", wait.process->program},
                                {"by", name_of(wait.by)},
                                {"name", object != nullptr ? object->name : wait.open->name},
                                {"ticket", has_ticket ? Json(wait.ticket) : Json()},
                                {"awaited", or_null(std::string(wait.awaited))},
                                {"seconds", wait.seconds},
                                {"since", std::time(nullptr) - static_cast<std::time_t>(wait.seconds)},
                                {"cause", diagnosis.cause},
                                {"blockers", pids_of(diagnosis.blockers)},
                                {"depth", depth},
                                {"text", sentence_of(diagnosis)},
                                {"socket", index_.socket()}});
  }

  const SnapshotIndex& index_;
  Json& report_;
  std::vector<Diagnosis> diagnoses_;
  std::map<const Process*, std::vector<const Diagnosis*>> by_process_;
  std::set<const Diagnosis*> reported_;
  std::set<const Process*> followed_;
};

}  // namespace

void why(const Options& options, std::optional<std::uint32_t> pid) {
  Json report{{"waits", Json::array()}, {"deadlocks", Json::array()}};
  std::string asked_of;
  for (const SnapshotIndex& index : index_snapshots(options)) {
    WaitChains chains(index, report);
    if (!pid) chains.follow_all();
    for (const auto& [key, process] : index.processes()) {
      if (process.pid != pid) continue;
      asked_of = process.describe() + (index.is_stopped(process) ? " is stopped, and" : "");
      chains.follow(&process);
    }
    chains.add_deadlocks();
  }
  if (pid && asked_of.empty())
    throw NotFound(support::format("pid {} is no daemon's client; see `cuevctl status`", *pid));
  if (options.json) return print(report);

  if (report["waits"].empty())
    std::cout << (pid ? asked_of + " is not waiting in cuev.\n" : "Nobody is waiting.\n");
  for (const Json& wait : report["waits"]) {
    std::cout << std::string(2 * std::min(wait["depth"].get<std::size_t>(), kDeepestIndent), ' ')
              << wait["text"].get<std::string>() << '\n';
  }
  for (const Json& deadlock : report["deadlocks"]) std::cout << deadlock["text"].get<std::string>() << '\n';
}

}  // namespace cuev::ctl
