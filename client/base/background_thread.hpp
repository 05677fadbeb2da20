#pragma once

#include <pthread.h>

#include <csignal>
#include <cuev/errors.hpp>
#include <thread>
#include <utility>

#include "support/format.hpp"

namespace cuev::detail {

// Starts a detached thread that takes none of the program's signals.
template <class Body>
void start_background_thread(const char* name, Body body) {
  struct AllSignalsBlocked {
    sigset_t before{};
    AllSignalsBlocked() {
      sigset_t all;
      ::sigfillset(&all);
      ::pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~AllSignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;

  try {
    std::thread([name, body = std::move(body)]() mutable {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }).detach();
  } catch (const std::system_error& error) {
    throw LimitExceeded(
        support::format("cannot start a thread: {}; end some, or raise `ulimit -u`", error.what()));
  }
}

}  // namespace cuev::detail
