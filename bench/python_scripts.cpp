#include "bench/python_scripts.hpp"

#include <fstream>

#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::bench {

std::map<std::string, Stats> measure_in_python([[maybe_unused]] const std::string& script,
                                               [[maybe_unused]] int count) {
  std::map<std::string, Stats> results;
#ifdef CUEV_PYTHON
  const PrivateDaemon daemon;
  const support::TempFolder folder;
  const std::string socket = daemon.connect().socket();
  support::ChildProcess python([&]() -> int {
    ::setenv("CUEV_SOCKET", socket.c_str(), 1);
    ::setenv("PYTHONPATH",
             support::format("{}:{}", CUEV_PYTHON_PATH, support::environment("PYTHONPATH")).c_str(), 1);
    support::exec({CUEV_PYTHON, support::format("{}/{}", CUEV_SCRIPTS, script), folder / "figures",
                   std::to_string(samples(count))});
  });
  require_success(python);
  std::ifstream figures(folder / "figures");
  std::string name;
  for (Stats stats; figures >> name >> stats.p50 >> stats.p99 >> stats.cpu;) results[name] = stats;
#endif
  return results;
}

}  // namespace cuev::bench
