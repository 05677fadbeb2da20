#include <CLI/CLI.hpp>
#include <cuev/device.hpp>
#include <iostream>

#include "tests/chaos/queue_supervisor.hpp"
#include "tests/chaos/supervisor.hpp"

int main(int argc, char** argv) {
  using cuev::chaos::Mode;
  try {
    const std::map<std::string, Mode> modes{
        {"host", Mode::host}, {"counter", Mode::counter}, {"ipc", Mode::ipc}};
    std::string mode = "host";
    std::uint64_t kills = 200;
    std::uint64_t seed = 1;
    bool queue = false;
    CLI::App app(
        "Kills, stops and resumes recorders, waiters, channels and a daemon of its own, and checks the "
        "data.");
    app.add_option("--mode", mode, "Threads, or streams of GPU 0 with that kind of event")
        ->check(CLI::IsMember(modes))
        ->capture_default_str();
    app.add_flag("--queue", queue, "Strike the producers and consumers of queues instead");
    app.add_option("--kills", kills)->capture_default_str();
    app.add_option("--seed", seed)->capture_default_str();
    CLI11_PARSE(app, argc, argv);
    ::setenv("CUEV_AUTOSTART", "0", 1);
    if (mode != "host" && cuev::Device::count() == 0) {
      std::cout << "skipped: there is no GPU\n";
      return 77;
    }
    cuev::chaos::Testbed testbed(modes.at(mode));
    std::cout << testbed.run([&] {
      return queue ? cuev::chaos::strike_queues(testbed, seed, kills)
                   : cuev::chaos::Supervisor(testbed, seed).run(kills);
    });
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "cuev-chaos: " << error.what() << '\n';
    return 1;
  }
}
