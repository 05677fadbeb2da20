#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/child_process.hpp"
#include "support/never_destroyed.hpp"
#include "support/shared_memory.hpp"
#include "support/temp_folder.hpp"

namespace cuev::test {

using namespace std::chrono_literals;

// For waits that should succeed. Only a failing test waits this long.
inline constexpr auto kLongTimeout = 60s;

// Polls until `condition` holds. Throws if it never does.
void wait_until(const std::string& what, const std::function<bool()>& condition);

using support::Shared;

// An object that is never destroyed.
template <class Object, class... Arguments>
Object& make_leaked(Arguments&&... arguments) {
  auto* object = new Object(std::forward<Arguments>(arguments)...);
  support::leak_on_purpose(object);
  return *object;
}

// Something that happens once, in any process. A stream can wait for it too.
class Signal {
 public:
  void raise() const { *word_ = 1; }
  [[nodiscard]] bool raised() const { return *word_ != 0; }
  void await() const {
    wait_until("a signal", [&] { return raised(); });
  }
  [[nodiscard]] void* address() const { return &*word_; }

 private:
  // A stream may still be looking at it when the test is over.
  const Shared<std::atomic<std::uint64_t>>& word_ = make_leaked<Shared<std::atomic<std::uint64_t>>>();
};

// Part of a test, run in a forked process. A failed expectation there makes it exit with 1.
class Child : public support::ChildProcess {
 public:
  explicit Child(const std::function<void()>& body);
  void expect_success();
};

inline Child fork_process(const std::function<void()>& body) { return Child(body); }
inline void in_process(const std::function<void()>& body) { Child(body).expect_success(); }

// Ends a child normally without unwinding, so that its objects are still open.
[[noreturn]] void exit_now();
[[noreturn]] void wait_to_be_killed();

using support::TempFolder;

std::string read_file(const std::string& path);
void await_stopped(pid_t pid);
std::size_t descriptors_of(pid_t pid);
std::chrono::nanoseconds cpu_time_of(pid_t pid);

// Variables to set, or with no value to unset.
using Environment = std::map<std::string, std::optional<std::string>>;
void apply(const Environment& environment);

// Another program, with its output kept.
class Program {
 public:
  // `prepare` runs in the new process, before the program does.
  explicit Program(std::vector<std::string> command, const Environment& environment = {},
                   const std::function<void()>& prepare = {});

  support::ChildProcess& process() { return process_; }

  // Waits for its exit code; -1 if it is still running.
  int finish() { return process_.wait(support::Deadline(kLongTimeout)).value_or(-1); }

  [[nodiscard]] std::string out() const { return read_file(folder_ / "out"); }
  [[nodiscard]] std::string err() const { return read_file(folder_ / "err"); }

 private:
  TempFolder folder_;
  support::ChildProcess process_;
};

// The path of one of the programs under test.
inline std::string built(const std::string& program) { return support::beside_this_program(program); }

// Matches a callable that throws `Type` with all of `parts` in its message.
template <class Type, class... Parts>
auto fails_with(const Parts&... parts) {
  return testing::ThrowsMessage<Type>(testing::AllOf(testing::_, testing::HasSubstr(parts)...));
}

}  // namespace cuev::test
