#include <fcntl.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cuev/timeout.hpp>
#include <iostream>
#include <thread>

#include "daemon/base/detach.hpp"
#include "daemon/base/log.hpp"
#include "daemon/base/systemd.hpp"
#include "daemon/gpu/gpu_helper.hpp"
#include "daemon/server/server.hpp"
#include "daemon/socket/listener.hpp"
#include "daemon/standby/job_folders.hpp"
#include "driver/gpus.hpp"
#include "proto/socket_path.hpp"
#include "support/format.hpp"
#include "support/standard_fds.hpp"
#include "support/text.hpp"

namespace {

using namespace cuev;
using namespace cuev::daemon;
using namespace std::chrono_literals;

const std::map<std::string, log::Level>& log_levels() {
  static const std::map<std::string, log::Level> levels{{"debug", log::Level::debug},
                                                        {"info", log::Level::info},
                                                        {"warn", log::Level::warn},
                                                        {"error", log::Level::error},
                                                        {"off", log::Level::off}};
  return levels;
}

struct Arguments {
  std::string socket;
  double idle_exit = 0;
  std::uint32_t max_events = ServerOptions{}.max_events;
  std::string log_level = "info";
  bool detach = false;
  bool list_gpus = false;
  bool stand_by = false;
  std::string help_with;
};

void add_options(CLI::App& app, Arguments& arguments) {
  app.set_version_flag("--version", "cuevd " CUEV_VERSION);
  app.add_option("--socket", arguments.socket,
                 "Where to listen [$CUEV_SOCKET, else /tmp/cuev-$UID/cuevd.sock]")
      ->option_text("PATH");
  app.add_option("--idle-exit", arguments.idle_exit, "Exit after this long with nothing to hold [0: never]")
      ->check(CLI::Range(0.0, 1e9))
      ->option_text("SECONDS");
  app.add_option("--max-events", arguments.max_events, "How many events can exist at once [65536]")
      ->check(CLI::Range(1, 1 << 22))
      ->option_text("N");
  app.add_option("--log-level", arguments.log_level, "debug, info, warn, error or off [info]")
      ->check(CLI::IsMember(log_levels()))
      ->option_text("LEVEL");
  // For the client library only.
  app.add_flag("--detach", arguments.detach)->group("");
  app.add_flag("--list-gpus", arguments.list_gpus)->group("");
  app.add_flag("--stand-by", arguments.stand_by)->group("");
  app.add_option("--help-with", arguments.help_with)->group("");
}

int list_gpus() {
  try {
    for (const auto& uuid : driver::visible_gpus()) std::cout << uuid << '\n';
  } catch (const CudaError& error) {
    if (error.code() != CUDA_ERROR_NO_DEVICE && error.code() != CUDA_ERROR_STUB_LIBRARY) throw;
  }
  return 0;
}

ServerOptions options_from(const Arguments& arguments) {
  return {arguments.max_events, Timeout(std::chrono::duration<double>(arguments.idle_exit)).duration(),
          divide_descriptor_limit(), arguments.detach, arguments.detach && JobStore::is_needed()};
}

// The server comes first so that no signal can leave the listener's files behind, and the listener goes first
// so that a new daemon can start while this one releases its GPUs.
void serve(Server& server, std::unique_ptr<Listener> listener) {
  log::info("cuevd {} is listening on {}", CUEV_VERSION, support::quote(listener->path()));
  systemd::notify("READY=1");
  server.run(*listener);
  systemd::notify("STOPPING=1");
  listener.reset();
  if (server.shut_down()) return;
  log::error("a call into the NVIDIA driver has not returned; exiting without it");
  std::_Exit(1);
}

// Files that cannot be used must not stop every later daemon.
void take_up_store(ServerOptions options, const std::string& path, DriverFiles& files,
                   std::unique_ptr<Server>& server) {
  options.stores_kept =
      JobStore::is_needed();  // even if it was started by hand, since later steps count on it
  try {
    auto stored = JobStore::claim(path);
    if (auto resumed = stored ? Server::resume(options, files, *stored) : nullptr) {
      server = std::move(resumed);
      return;
    }
  } catch (const std::exception& error) {
    log::warn("cannot use what the job's earlier steps kept: {}", error.what());
  }
  server->note_lost(JobStore::discard(path));
}

void serve_afresh(const Arguments& arguments, std::string path) {
  auto activated = systemd::activated_socket();
  if (activated.fd) path = activated.path;
  DriverFiles files;
  const ServerOptions options = options_from(arguments);
  auto server = std::make_unique<Server>(options, files);
  auto listener = std::make_unique<Listener>(path, std::move(activated.fd), files);
  if (arguments.detach) silence_output();
  take_up_store(options, path, files, server);
  start_removing_folders_of_ended_jobs();
  serve(*server, std::move(listener));
}

// The last daemon's socket lock goes a moment after its journal's, and a search for stale files may take it.
std::unique_ptr<Listener> inherit_listener(const std::string& path, const support::UniqueFd& socket,
                                           DriverFiles& files) {
  for (const support::Deadline deadline(5s);; std::this_thread::sleep_for(5ms)) {
    try {
      auto listener = std::make_unique<Listener>(
          path, support::UniqueFd(::fcntl(socket.get(), F_DUPFD_CLOEXEC, 0)), files);
      listener->take_over();
      return listener;
    } catch (const AlreadyRunning&) {
      if (deadline.passed()) throw;
    }
  }
}

void serve_as_successor(const Arguments& arguments, const std::string& path) {
  const ServerOptions options = options_from(arguments);
  auto inherited = stand_by(path);
  if (!inherited) return;
  support::UniqueFd socket = inherited->take(InheritedFds::kListener);
  DriverFiles files;
  const auto server = Server::take_over(options, files, *inherited);
  if (!server) return;
  inherited.reset();
  auto listener = inherit_listener(path, socket, files);
  socket.reset();
  serve(*server, std::move(listener));
}

int run(const Arguments& arguments) {
  const support::StandardFdsFilled filled;
  std::signal(SIGPIPE, SIG_IGN);
  const std::string path = proto::socket_path(arguments.socket);
  if (arguments.detach) detach();
  log::start(log_levels().at(arguments.log_level));
  if (!arguments.help_with.empty()) {
    help_with_gpu(path, arguments.help_with);
  } else if (arguments.stand_by) {
    serve_as_successor(arguments, path);
  } else {
    serve_afresh(arguments, path);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  Arguments arguments;
  try {
    CLI::App app("Creates CUDA interprocess events, counters and buffers, and shares them by name.", "cuevd");
    add_options(app, arguments);
    CLI11_PARSE(app, argc, argv);
    return arguments.list_gpus ? list_gpus() : run(arguments);
  } catch (const std::exception& error) {
    // When several clients start a daemon at once, losing the race is no failure.
    if (arguments.detach && dynamic_cast<const AlreadyRunning*>(&error) != nullptr) return 0;
    std::cerr << support::format("cuevd: {}\n", error.what());
    return 1;
  }
}
