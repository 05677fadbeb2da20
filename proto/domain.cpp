#include "proto/domain.hpp"

#include <sys/stat.h>

#include <fstream>
#include <sstream>

#include "support/text.hpp"

namespace cuev::proto {

std::string own_domain() {
  using support::environment;
  std::ostringstream name;
  for (const char* file : {"/proc/self/ns/pid", "/proc/self/ns/cgroup"}) {
    struct stat status {};
    ::stat(file, &status);
    name << status.st_ino << ' ';
  }
  name << environment("SLURM_JOB_ID") << '.' << environment("SLURM_STEP_ID") << ' ';
  // A step's tasks may each have a cgroup, but what they leave behind is ended with the step.
  if (environment("SLURM_STEP_ID").empty()) name << std::ifstream("/proc/self/cgroup").rdbuf();
  return support::printable(name.str());
}

}  // namespace cuev::proto
