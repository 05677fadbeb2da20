#include <CLI/CLI.hpp>
#include <iostream>
#include <random>

#include "support/child_process.hpp"
#include "support/format.hpp"
#include "tools/demo/producer.hpp"
#include "tools/demo/report.hpp"

namespace {

using namespace cuev;
using namespace cuev::demo;
using namespace std::chrono_literals;

constexpr int kExitFailed = 1;
constexpr int kExitProducerDied = 3;

struct Arguments {
  std::string path;
  bool has_path = false;
  int producers = 2;
  std::string device;
  std::string kind;
  bool kill_producer = false;
};

void add_options(CLI::App& app, Arguments& arguments) {
  app.set_version_flag("--version", "cuev-ipc-demo " CUEV_VERSION);
  app.add_option("PATH", arguments.path, "A folder or a file [generated data]");
  app.add_option("--producers", arguments.producers, "How many processes read and upload [2]")
      ->check(CLI::Range(1, 64))
      ->option_text("N");
  app.add_option("--device", arguments.device, "Where the shared buffers are [0; host if there is no GPU]")
      ->check(CLI::IsMember({"host"}) | CLI::TypeValidator<std::uint16_t>())
      ->option_text("N|host");
  app.add_option("--kind", arguments.kind, "The kind of event [ipc; counter on the host]")
      ->check(CLI::IsMember({"ipc", "counter"}))
      ->option_text("ipc|counter");
  app.add_flag("--kill-producer", arguments.kill_producer, "Kill a producer midway; the exit code is then 3");
}

Settings choose_settings(const Arguments& arguments) {
  Settings settings;
  settings.prefix = support::format("cuev-ipc-demo/{:x}/", std::random_device()());
  if (arguments.device.empty() && Device::count() > 0) settings.gpu = Device::ordinal(0);
  if (!arguments.device.empty() && arguments.device != "host")
    settings.gpu = Device::ordinal(std::stoi(arguments.device));
  if (settings.gpu) {
    settings.kind = arguments.kind == "counter" ? EventKind::counter : EventKind::ipc;
  } else if (arguments.kind == "ipc") {
    throw InvalidArgument("--kind ipc needs a GPU; on the host, use --kind counter");
  } else if (arguments.device.empty()) {
    std::cerr << "No GPU found: using counters and host buffers.\n";
  }
  return settings;
}

// Once a producer has joined, its channel tells of its end. This catches one that failed before that.
void check_started(std::vector<support::ChildProcess>& producers, const std::vector<Channel>& channels,
                   Collector& collector) {
  for (std::size_t i = 0; i < producers.size(); ++i) {
    if (producers[i].wait(support::Deadline(0s)) && channels[i].published() == Ticket{0}) {
      collector.fail(std::make_exception_ptr(Error("a producer failed to start")));
    }
  }
}

// A stream may be stuck behind the dead producer, so this does not unwind.
[[noreturn]] void exit_after(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const PeerLost& error) {
    print_error(support::format("PeerLost: {}", error.what()));
    std::_Exit(kExitProducerDied);
  } catch (const std::exception& error) {
    print_error(error.what());
    std::_Exit(kExitFailed);
  }
}

int run(const Arguments& arguments) {
  const Listing listing = arguments.has_path ? list_files(arguments.path) : generated_files();
  const Settings settings = choose_settings(arguments);

  // None of this starts CUDA, so the producers can still be forked.
  const auto client = Client::connect();
  const auto next_file = client.create_buffer(std::nullopt, sizeof(std::atomic<std::size_t>), host);
  std::vector<Channel> channels;
  std::vector<support::ChildProcess> producers;
  for (int i = 0; i < arguments.producers; ++i) {
    channels.push_back(create_channel_for(client, settings, i));
    producers.emplace_back([&] {
      produce(settings, i, listing.sources, *static_cast<std::atomic<std::size_t>*>(next_file.data()),
              arguments.kill_producer && i == 0);
      return 0;
    });
  }

  Collector collector(client, settings, channels);
  Progress progress;
  while (!progress.failure && progress.channels_finished < channels.size()) {
    show_progress(progress, listing.sources.size());
    check_started(producers, channels, collector);
    progress = collector.wait(100ms);
  }
  clear_progress();
  const bool all_read = print_files(listing, progress);
  if (progress.failure) {
    for (auto& producer : producers) producer.kill();
    exit_after(progress.failure);
  }
  print_summary(settings, arguments.producers, std::move(progress));
  for (auto& producer : producers) producer.wait(support::Deadline(30s));
  return all_read ? 0 : kExitFailed;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    CLI::App app("Moves files between processes through shared GPU buffers, and prints their CRC-32.",
                 "cuev-ipc-demo");
    Arguments arguments;
    add_options(app, arguments);
    CLI11_PARSE(app, argc, argv);
    arguments.has_path = app.count("PATH") > 0;
    return run(arguments);
  } catch (const std::exception& error) {
    print_error(error.what());
    return kExitFailed;
  }
}
