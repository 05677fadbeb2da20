// Why each wait has not ended, and which of them never will.
#pragma once

#include "tools/ctl/snapshot_index.hpp"

namespace cuev::ctl {

struct Diagnosis {
  enum class Blame {
    recorder,  // it ends when one of the blockers makes a call
    holder,    // the same, unless a process that has not come yet does
    stream,    // it ends when their streams go on
  };

  const Wait* wait;
  std::string awaited = {};  // such as `ticket 3 of event "x"`
  const char* cause = "";    // for programs
  std::string reason = {};   // for people
  Blame blame = Blame::recorder;
  std::vector<const Process*> blockers = {};
};

Diagnosis diagnose(const SnapshotIndex& index, const Wait& wait);

struct Deadlock {
  std::vector<const Process*> cycle;  // each waits for the next
  bool certain;                       // as far as cuev can see
};

std::vector<Deadlock> find_deadlocks(const std::vector<Diagnosis>& diagnoses);

}  // namespace cuev::ctl
