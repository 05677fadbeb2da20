// cuevctl's commands. Each prints its result, and throws a `cuev::Error` if it has none.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cuev/timeout.hpp>
#include <optional>
#include <string>
#include <vector>

namespace cuev::ctl {

struct Options {
  std::string socket;
  bool json = false;
  std::optional<double> seconds;  // --timeout

  // How long a daemon has to answer, and for `doctor` a GPU.
  [[nodiscard]] Timeout timeout(Timeout usual) const {
    return seconds ? Timeout(std::chrono::duration<double>(*seconds)) : usual;
  }
};

void status(const Options& options);
void list(const Options& options);
void top(const Options& options, double interval, std::uint64_t frames);
void why(const Options& options, std::optional<std::uint32_t> pid);
void metrics(const Options& options);

void break_waits(const Options& options, const std::string& name);
void create(const Options& options, const std::string& name, std::optional<int> gpu, bool timing,
            bool exist_ok);
void record(const Options& options, const std::string& name);
void wait(const Options& options, const std::string& name, std::optional<std::uint64_t> ticket);
void remove(const Options& options, const std::string& name);

// Returns whether every check passed.
bool doctor(const Options& options);

void trace(const Options& options, const std::string& folder, const std::string& output);

// The exit code when `run` fails, and not its command.
inline constexpr int kRunFailed = 125;
inline constexpr std::chrono::seconds kJobStartTimeout{60};

// Returns the command's exit code, or dies of the signal that has ended it.
int run(const Options& options, const std::vector<std::string>& command, bool wants_mps);
void serve_parent(const Options& options, pid_t parent, bool wants_mps);

// As JSON.
void print_failure(const char* type, const char* message);

}  // namespace cuev::ctl
