#include "tools/ctl/diagnosis.hpp"

#include <set>

#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::ctl {
namespace {

using proto::Subject;
using support::quote;
using Blame = Diagnosis::Blame;
using Processes = std::vector<const Process*>;

// A snapshot is not of one instant, so the shorter waits of a healthy job can seem to form a cycle.
constexpr double kShortestInDeadlock = 0.2;
constexpr std::size_t kMostNamed = 3;

template <class Test>
Processes holders_who(const SnapshotIndex& index, const Object& event, Test test) {
  Processes found;
  std::set<const Process*> seen;
  for (const Opening& opening : index.openings_of(event)) {
    const Process* process = &index.process_of(opening);
    if (test(opening) && seen.insert(process).second) found.push_back(process);
  }
  return found;
}

std::string names_of(const Processes& processes) {
  std::string text;
  for (std::size_t i = 0; i < std::min(processes.size(), kMostNamed); ++i)
    text += (i == 0 ? "" : " and ") + processes[i]->describe();
  return processes.size() > kMostNamed
             ? support::format("{} and {} more", text, processes.size() - kMostNamed)
             : text;
}

std::string awaited_by(const SnapshotIndex& index, const Wait& wait) {
  if (wait.open != nullptr)
    return support::format("{} {} to appear", noun(wait.open->kind), quote(wait.open->name));
  if (wait.event->queue != 0)
    return (wait.event->is_items ? "an item of queue " : "room in queue ") +
           quote(index.owner_of(*wait.event).name);
  const Object* channel = index.channel_of(*wait.event);
  const std::string what =
      channel != nullptr ? "channel " + quote(channel->name) : "event " + quote(wait.event->name);
  if (wait.subject == Subject::turn) return "its turn to record " + what;
  if (wait.subject == Subject::consumers) return support::format("consumer {} of {}", wait.ticket, what);
  if (channel == nullptr) return support::format("ticket {} of {}", wait.ticket, what);
  if (wait.subject == Subject::own_slot || !wait.event->is_ready) return "a slot of " + what;
  return support::format("message {} of {}", wait.ticket, what);
}

class WaitDiagnoser {
 public:
  WaitDiagnoser(const SnapshotIndex& index, const Wait& wait)
      : index_(index), wait_(wait), result_{.wait = &wait, .awaited = awaited_by(index, wait)} {}

  Diagnosis run() {
    if (wait_.open != nullptr) return conclude("no_such_name", "nobody has created it");
    if (event().queue != 0) return blame_the_other_side();
    if (wait_.subject == Subject::consumers) return conclude("no_consumer", "it has not joined");
    if (wait_.subject == Subject::own_slot)
      return conclude("own_slot",
                      "the producer itself holds every slot, or its stream is still writing to one");
    if (wait_.subject == Subject::turn) return blame_the_owner();
    if (event().health == proto::Health::broken) {
      return conclude("broken", "the ipc event is broken, and the driver never lets the stream go on");
    }
    if (event().issued >= wait_.ticket) return blame_the_gpu();
    result_.blockers = holders_who(index_, event(), [](const Opening& opening) { return opening.recorder; });
    return result_.blockers.empty() ? blame_nobody() : blame_the_recorders();
  }

 private:
  [[nodiscard]] const Object& event() const { return *wait_.event; }
  [[nodiscard]] bool is_for_a_slot() const { return event().channel != 0 && !event().is_ready; }

  [[nodiscard]] Processes stopped_blockers() const {
    Processes stopped;
    std::ranges::copy_if(result_.blockers, std::back_inserter(stopped),
                         [&](const Process* process) { return index_.is_stopped(*process); });
    return stopped;
  }

  Diagnosis conclude(const char* cause, std::string reason) {
    result_.cause = cause;
    result_.reason = std::move(reason);
    return std::move(result_);
  }

  // Of a queue. Any process may still come to it, so no deadlock is certain.
  Diagnosis blame_the_other_side() {
    const Object& queue = index_.owner_of(event());
    const bool gets = event().is_items;
    result_.blockers = index_.side_of(queue, gets);
    result_.blame = Blame::holder;
    if (gets && queue.issued > queue.completed) {
      result_.blame = Blame::stream;
      return conclude("gpu_pending", "the GPU has not finished copying its items in");
    }
    const char* state = gets ? "it is empty" : "it is full";
    const char* role = gets ? "producer" : "consumer";
    if (result_.blockers.empty()) {
      return conclude(gets ? "no_producer" : "no_consumer",
                      support::format("{}, and has no {}{}", state, role, blame_the_other_holders()));
    }
    const Processes stopped = stopped_blockers();
    const bool several = result_.blockers.size() > 1;
    const std::string who = support::format("{}, and its {}{}, {}, ", state, role, several ? "s" : "",
                                            names_of(result_.blockers));
    if (stopped == result_.blockers)
      return conclude("stopped", who + (several ? "are stopped" : "is stopped"));
    return conclude(
        gets ? "queue_empty" : "queue_full",
        support::format("{}{} {} no more", who, several ? "have" : "has", gets ? "put" : "taken"));
  }

  Diagnosis blame_the_owner() {
    result_.blockers =
        holders_who(index_, event(), [](const Opening& opening) { return opening.inside_record; });
    result_.blame = Blame::stream;  // a running owner waits only for a GPU
    const std::string who = result_.blockers.empty() ? "another recorder" : names_of(result_.blockers);
    if (!stopped_blockers().empty()) return conclude("stopped", who + " is stopped inside record");
    return conclude("inside_record", who + " is inside record");
  }

  Diagnosis blame_the_gpu() {
    result_.blockers = holders_who(
        index_, event(), [&](const Opening& opening) { return opening.last_ticket > event().completed; });
    result_.blame = Blame::stream;
    const char* what = is_for_a_slot() ? "reading the slot" : "it";
    return conclude("gpu_pending", support::format("the GPU has not finished {}{}{}", what,
                                                   result_.blockers.empty() ? "" : ", on a stream of ",
                                                   names_of(result_.blockers)));
  }

  // Any holder could record, but one that waits for the same event is hardly about to. Returns the end of a
  // sentence.
  std::string blame_the_other_holders() {
    result_.blockers = holders_who(index_, event(), [&](const Opening& opening) {
      return opening.waiting_for == 0 && &index_.process_of(opening) != wait_.process;
    });
    result_.blame = Blame::holder;
    return result_.blockers.empty() ? "" : ", though it is open in " + names_of(result_.blockers);
  }

  Diagnosis blame_nobody() {
    if (event().channel != 0) return conclude("no_producer", "the channel has no producer yet");
    const std::string others = blame_the_other_holders();
    if (event().issued == 0) return conclude("never_recorded", "nobody has ever recorded it" + others);
    return conclude("no_recorder", "its recorders have left" + others);
  }

  Diagnosis blame_the_recorders() {
    const Processes stopped = stopped_blockers();
    const Processes& named = stopped.empty() ? result_.blockers : stopped;
    const bool several = named.size() > 1;
    const char* role = is_for_a_slot()        ? "a consumer"
                       : event().channel != 0 ? "the producer"
                       : several              ? "the recorders"
                                              : "the recorder";
    const std::string who = support::format("{}, {}, ", role, names_of(named));
    if (!stopped.empty()) {
      return conclude("stopped",
                      support::format("{}{}{} stopped", who, is_for_a_slot() ? "holds the slot and " : "",
                                      several ? "are" : "is"));
    }
    if (is_for_a_slot()) return conclude("slot_held", who + "holds the slot");
    return conclude("not_issued",
                    support::format("{}{}{}", who, several ? "have" : "has",
                                    event().channel != 0 ? " not published it" : " not issued it"));
  }

  const SnapshotIndex& index_;
  const Wait& wait_;
  Diagnosis result_;
};

// Such as `pid 12 (python), DataLoader worker 1, which is stopped`.
std::string describe_with_roles(const SnapshotIndex& index, const Object& channel,
                                const Processes& processes) {
  std::string text;
  for (const Process* process : processes) {
    const std::string_view role = index.role_of(*process, channel);
    text += support::format("{}{}{}{}{}", text.empty() ? "" : ", and ", process->describe(),
                            role.empty() ? "" : ", ", support::printable(role),
                            index.is_stopped(*process) ? ", which is stopped" : "");
  }
  return text;
}

// For somebody who uses a thing that is built on a channel, and knows nothing of the channel.
std::string plain_reason(const SnapshotIndex& index, const Diagnosis& diagnosis) {
  const std::string_view cause = diagnosis.cause;
  if (cause == "own_slot") return "it is itself still using the memory that this needs";
  if (cause == "broken") return "that can no longer happen, and the driver never lets the stream go on";
  const std::string who =
      describe_with_roles(index, *index.channel_of(*diagnosis.wait->event), diagnosis.blockers);
  if (cause == "gpu_pending")
    return support::format("the GPU has not finished the work{}{}", who.empty() ? "" : " of ", who);
  if (!who.empty()) return "that is up to " + who;
  return cause == "inside_record" ? "another thread or process is in the way"
                                  : "the process that it needs has not come";
}

// Whether it holds up a thread, and only the processes that it names can end it.
bool is_certain(const Diagnosis& diagnosis) {
  return diagnosis.blame == Blame::recorder && diagnosis.wait->by == Wait::By::thread &&
         std::ranges::count(diagnosis.blockers, diagnosis.wait->process) == 0;
}

// For each process that nobody can free, a wait of its whose blockers are all such processes too.
std::map<const Process*, const Diagnosis*> find_stuck(std::vector<const Diagnosis*> waits) {
  for (;;) {
    std::map<const Process*, const Diagnosis*> stuck;
    for (const Diagnosis* diagnosis : waits) stuck.emplace(diagnosis->wait->process, diagnosis);
    const auto may_end = [&](const Diagnosis* diagnosis) {
      return std::ranges::any_of(diagnosis->blockers,
                                 [&](const Process* blocker) { return !stuck.contains(blocker); });
    };
    if (std::erase_if(waits, may_end) == 0) return stuck;
  }
}

const Process* next_in_cycle(const Diagnosis& diagnosis) {
  const auto& blockers = diagnosis.blockers;
  return blockers.front() != diagnosis.wait->process ? blockers.front() : blockers.back();
}

}  // namespace

Diagnosis diagnose(const SnapshotIndex& index, const Wait& wait) {
  Diagnosis diagnosis = WaitDiagnoser(index, wait).run();
  if (!wait.awaited.empty()) {
    diagnosis.awaited = support::printable(wait.awaited);
    diagnosis.reason = plain_reason(index, diagnosis);
  }
  return diagnosis;
}

std::vector<Deadlock> find_deadlocks(const std::vector<Diagnosis>& diagnoses) {
  std::vector<Deadlock> deadlocks;
  std::set<const Process*> visited;
  for (const bool certain : {true, false}) {
    std::vector<const Diagnosis*> waits;
    for (const Diagnosis& diagnosis : diagnoses) {
      const bool counts = diagnosis.blame != Blame::stream && !diagnosis.blockers.empty() &&
                          diagnosis.wait->seconds >= kShortestInDeadlock;
      if (counts && (!certain || is_certain(diagnosis))) waits.push_back(&diagnosis);
    }
    const auto stuck = find_stuck(waits);
    for (const auto& [start, wait] : stuck) {
      Processes path;
      const Process* next = start;
      for (; visited.insert(next).second; next = next_in_cycle(*stuck.at(next))) path.push_back(next);
      path.erase(path.begin(), std::ranges::find(path, next));
      std::ranges::rotate(path, std::ranges::min_element(path, {}, &Process::pid));
      if (!path.empty()) deadlocks.push_back({std::move(path), certain});
    }
  }
  return deadlocks;
}

}  // namespace cuev::ctl
