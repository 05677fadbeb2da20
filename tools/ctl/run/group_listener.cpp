#include "tools/ctl/run/group_listener.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>

#include "support/system_error.hpp"
#include "tools/ctl/run/signal_set.hpp"

namespace cuev::ctl {
namespace {

// A scheduler signals a job's processes one by one.
constexpr timespec kTimeForSignalToCome{0, 100'000'000};
constexpr int kListenerAnswerMs = 5000;

// Or a signal from `pkill -f cuevctl` would seem to be for the whole group.
void hide_name() {
  const std::string name = "cuev-listener";
  std::ifstream arguments("/proc/self/cmdline");
  const auto length = static_cast<std::size_t>(std::distance(std::istreambuf_iterator<char>(arguments), {}));
  std::memset(program_invocation_name, 0, length);
  if (length > 0) name.copy(program_invocation_name, length - 1);
  ::prctl(PR_SET_NAME, name.c_str());
}

int answer_questions(int socket) {
  hide_name();
  for (char signal = 0; ::recv(socket, &signal, 1, 0) == 1;) {
    const sigset_t only = set_of({signal});
    const char has_had = ::sigtimedwait(&only, nullptr, &kTimeForSignalToCome) > 0 ? 1 : 0;
    ::send(socket, &has_had, 1, MSG_NOSIGNAL);
  }
  return 0;
}

}  // namespace

GroupListener::GroupListener() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    support::throw_errno("create a socket");
  socket_.reset(ends[0]);
  const support::UniqueFd theirs(ends[1]);
  process_.emplace([&] { return answer_questions(theirs.get()); });
}

bool GroupListener::has_had(int signal) {
  auto byte = static_cast<char>(signal);
  pollfd answer{socket_.get(), POLLIN, 0};
  if (::send(socket_.get(), &byte, 1, MSG_NOSIGNAL) == 1 && ::poll(&answer, 1, kListenerAnswerMs) == 1 &&
      ::recv(socket_.get(), &byte, 1, 0) == 1)
    return byte != 0;
  socket_.reset();  // a late answer would be taken for the next one
  return false;
}

}  // namespace cuev::ctl
