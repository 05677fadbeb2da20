#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>

#include "support/format.hpp"
#include "support/is_a.hpp"
#include "support/standard_fds.hpp"
#include "support/text.hpp"
#include "tools/ctl/commands.hpp"
#include "tools/ctl/manual.hpp"

namespace {

using namespace cuev;
using support::is_a;

struct Failure {
  const char* name;
  int exit_code;
};

Failure classify(const std::exception& error) {
  if (is_a<InvalidArgument>(error)) return {"invalid_argument", 2};
  if (is_a<DaemonLost>(error)) return {"no_daemon", 3};
  if (is_a<NotFound>(error)) return {"not_found", 4};
  if (is_a<AlreadyExists>(error)) return {"already_exists", 5};
  if (is_a<TimeoutError>(error)) return {"timeout", 6};
  if (is_a<PeerLost>(error)) return {"peer_lost", 7};
  if (is_a<Closed>(error)) return {"closed", 8};
  if (is_a<LimitExceeded>(error)) return {"limit_exceeded", 9};
  return {"error", 1};
}

constexpr const char* kExitCodes =
    "Exit codes: 0 done, 1 other failure, 2 bad argument, 3 no daemon, 4 no such name, 5 name taken, 6 timed "
    "out,\n"
    "7 recorder died or event broken, 8 recorder closed, 9 limit reached. `run` gives its command's, or 125 "
    "if it\ncould not start the job.";

// Where the job's command begins, or `argc` if this is not `run`. CLI11 would take some of it for its own.
int start_of_command(int argc, char** argv) {
  bool is_run = false;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--socket" || word == "--timeout" || word == "--for-parent") {
      ++i;
    } else if (is_run && (word == "--" || !word.starts_with('-'))) {
      return i;
    } else if (!word.starts_with('-')) {
      if (word != "run") break;
      is_run = true;
    }
  }
  return argc;
}

int report_failure(const std::exception& error, bool as_json) {
  const Failure failure = classify(error);
  std::cerr << "cuevctl: " << error.what() << '\n';
  if (as_json) ctl::print_failure(failure.name, error.what());
  return failure.exit_code;
}

// CLI11 would wrap a negative number, read "010" as octal, and let NaN through a range.
template <class Number>
CLI::Option* add_number(CLI::App* command, const std::string& name, std::optional<Number>& target,
                        Number least, const std::string& help) {
  const auto parse = [&target, name, least](const CLI::results_t& given) {
    const std::string& text = given.back();
    Number value{};
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (stop != end || error != std::errc() || !(value >= least))
      throw CLI::ValidationError(name,
                                 support::format("must be a number, and at least {}, not {}", least, text));
    target = value;
    return true;
  };
  return command->add_option(name, CLI::callback_t(parse), help)->type_name("N");
}

class CommandLine {
 public:
  explicit CommandLine(std::vector<std::string> job) : job_(std::move(job)) {
    app_.set_version_flag("--version", "cuevctl " CUEV_VERSION);
    app_.require_subcommand(1);
    app_.footer(kExitCodes);
    add_common_options(&app_);
    add_inspecting_commands();
    add_changing_commands();
    add_run();
    add("doctor", "Check this machine, by passing real events between processes",
        [&] { exit_code_ = ctl::doctor(options_) ? 0 : 1; });
    CLI::App* trace = add("trace", "Join the files of CUEV_TRACE into one for Perfetto",
                          [&] { ctl::trace(options_, name_, output_); });
    trace->add_option("DIR", name_, "The folder that CUEV_TRACE named, or one file of timelines")->required();
    trace->add_option("-o,--output", output_,
                      "The file to write, or - for standard output [cuev-trace.json]");
    add_bare("completion", "Print the script that completes these commands in bash or zsh",
             [&] { std::cout << ctl::completion_script(app_); });
    add_bare("manual", "Print the manual page", [&] { std::cout << ctl::manual_page(app_); });
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      throw InvalidArgument(support::printable(error.what()) + "; see `cuevctl --help`");
    }
    chosen_();
    if (!std::cout.flush()) throw Error("cannot write the output");
    return exit_code_;
  }

 private:
  void add_common_options(CLI::App* command) {
    command
        ->add_option("--socket", options_.socket,
                     "The daemon [$CUEV_SOCKET, else all of yours in /tmp/cuev-$UID]")
        ->type_name("PATH");
    command->add_flag("--json", options_.json, "Print JSON");
    add_number(command, "--timeout", options_.seconds, 0.0, "Seconds to wait [for a ticket, for ever]");
  }

  CLI::App* add_bare(const char* name, const char* help, const std::function<void()>& action) {
    return app_.add_subcommand(name, help)->callback([this, action] { chosen_ = action; });
  }

  CLI::App* add(const char* name, const char* help, const std::function<void()>& action) {
    CLI::App* command = add_bare(name, help, action);
    add_common_options(command);
    return command;
  }

  CLI::App* add_named(const char* name, const char* help, const std::function<void()>& action) {
    CLI::App* command = add(name, help, action);
    command->add_option("NAME", name_, "The object's name")->required();
    return command;
  }

  void add_inspecting_commands() {
    add("status", "Show each daemon's version, GPUs, clients and limits", [&] { ctl::status(options_); });
    add("list", "List the events, channels and buffers", [&] { ctl::list(options_); });
    CLI::App* top = add("top", "The same, live, with tickets completed a second", [&] {
      constexpr double day = 86400;
      ctl::top(options_, std::min(interval_.value_or(1), day), number_.value_or(0));
    });
    add_number(top, "--interval", interval_, 0.01, "Seconds between frames [1]");
    add_number<std::uint64_t>(top, "--count", number_, 1, "Stop after this many frames");
    CLI::App* why = add("why", "Say who waits for what, and why", [&] { ctl::why(options_, pid_); });
    add_number<std::uint32_t>(why, "PID", pid_, 1, "Follow only this process's waits");
    add("metrics", "Print metrics for Prometheus", [&] { ctl::metrics(options_); });
  }

  void add_changing_commands() {
    add_named("break", "Break an event or a channel, so that its waits fail",
              [&] { ctl::break_waits(options_, name_); });
    CLI::App* create = add_named("create", "Create a counter that stays until it is removed",
                                 [&] { ctl::create(options_, name_, gpu_, timing_, exist_ok_); });
    add_number(create, "--device", gpu_, 0, "Create an ipc event on this GPU instead");
    create->add_flag("--timing", timing_, "Stamp its records");
    create->add_flag("--exist-ok", exist_ok_, "Succeed if it exists already");
    add_named("record",
              "Complete a record, and print its ticket. Leaving then closes an event that is not kept",
              [&] { ctl::record(options_, name_); });
    CLI::App* wait =
        add_named("wait", "Wait for a name and then a ticket", [&] { ctl::wait(options_, name_, number_); });
    add_number<std::uint64_t>(wait, "TICKET", number_, 0, "[the latest, or the first if there is none]");
    add_named("remove", "Free a name", [&] { ctl::remove(options_, name_); });
  }

  void add_run() {
    CLI::App* run = add("run", "Run `-- COMMAND [ARGS]` with a daemon of its own", [&] { run_job(); });
    run->footer("After the options comes the job, as in: cuevctl run --mps -- python train.py");
    run->get_option("--socket")->description("Make the job's folder beside this socket");
    run->get_option("--timeout")->description("Seconds for the daemon and MPS to start [60]");
    run->get_option("--json")->group("");
    run->add_flag("--mps", mps_,
                  "Share the GPU through NVIDIA's MPS, so that it need not switch between processes");
    add_number<std::uint32_t>(run, "--for-parent", pid_, 1, "")->group("");  // for the Python package only
  }

  void run_job() {
    if (pid_) return ctl::serve_parent(options_, static_cast<pid_t>(*pid_), mps_);
    if (!job_.empty() && job_.front() == "--") job_.erase(job_.begin());
    if (job_.empty())
      throw InvalidArgument("there is no command to run; give one, as in `cuevctl run -- ./job`");
    try {
      exit_code_ = ctl::run(options_, job_, mps_);
    } catch (const std::exception& error) {
      report_failure(error, false);
      exit_code_ = ctl::kRunFailed;
    }
  }

  CLI::App app_{"Looks into cuev's daemons and the jobs that use them. Only `run` starts one.", "cuevctl"};
  std::vector<std::string> job_;
  std::function<void()> chosen_;
  ctl::Options options_;
  std::string name_;
  std::string output_ = "cuev-trace.json";
  std::optional<double> interval_;
  std::optional<std::uint64_t> number_;
  std::optional<std::uint32_t> pid_;
  std::optional<int> gpu_;
  bool timing_ = false;
  bool exist_ok_ = false;
  bool mps_ = false;
  int exit_code_ = 0;
};

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): writing two strings as JSON cannot fail with a type error
int main(int argc, char** argv) {
  const support::StandardFdsFilled filled;
  const int own = start_of_command(argc, argv);
  try {
    return CommandLine({argv + own, argv + argc}).run(own, argv);
  } catch (const std::exception& error) {
    // The arguments may not have parsed.
    return report_failure(error, std::find(argv, argv + own, std::string_view("--json")) != argv + own);
  }
}
