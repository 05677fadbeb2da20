#include "bench/python_trips.hpp"

#include <fstream>

#include "support/text.hpp"

namespace cuev::bench {

std::map<std::string, Stats> measure_python_trips() {
  std::map<std::string, Stats> results;
#ifdef CUEV_PYTHON
  const PrivateDaemon daemon;
  const support::TempFolder folder;
  const std::string socket = daemon.connect().socket();
  support::ChildProcess python([&]() -> int {
    ::setenv("CUEV_SOCKET", socket.c_str(), 1);
    ::setenv("PYTHONPATH", support::concat(CUEV_PYTHON_PATH, ':', support::environment("PYTHONPATH")).c_str(),
             1);
    support::exec({CUEV_PYTHON, CUEV_PYTHON_TRIPS, folder / "figures", std::to_string(samples(300))});
  });
  require_success(python);
  std::ifstream figures(folder / "figures");
  std::string name;
  for (Stats stats; figures >> name >> stats.p50 >> stats.p99 >> stats.cpu;) results[name] = stats;
#endif
  return results;
}

}  // namespace cuev::bench
