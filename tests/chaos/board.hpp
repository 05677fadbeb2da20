// What the supervisor and the actors share. Any of them may die at any moment, so it holds only atomics.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

namespace cuev::chaos {

enum class Mode { host, counter, ipc };

enum class Role { leader, follower, waiter, producer, consumer, latest_producer, latest_consumer };

struct Part {
  Role role;
  const char* name;
  bool immortal = false;    // never killed, so that whatever it leaks adds up
  bool never_asks = false;  // it trusts whatever its stream has read
};

inline constexpr std::array kCast{Part{Role::leader, "first recorder"},
                                  Part{Role::follower, "second recorder"},
                                  Part{Role::waiter, "waiter"},
                                  Part{Role::waiter, "lasting waiter", true},
                                  Part{Role::waiter, "waiter that never asks", false, true},
                                  Part{Role::producer, "producer"},
                                  Part{Role::consumer, "consumer"},
                                  Part{Role::consumer, "lasting consumer", true},
                                  Part{Role::consumer, "consumer that never asks", false, true},
                                  Part{Role::latest_producer, "producer of the latest"},
                                  Part{Role::latest_consumer, "consumer of the latest"},
                                  Part{Role::latest_consumer, "lasting consumer of the latest", true}};

// How an actor exits when an `ipc` stream of its is stuck, and it has been told.
inline constexpr int kStuckAndTold = 3;

using Count = std::atomic<std::uint64_t>;

struct Board {
  Count clock;  // the supervisor's; streams wait for it, so that kills find work pending
  Count last_round;
  Count event_round;  // names the event and the buffer now in use
  Count channel_round;
  Count latest_round;
  Count finish;
  std::array<Count, kCast.size()> checked;  // tickets and messages that each actor has seen through
  Count peer_lost;
  Count daemon_lost;
};

struct Stage {
  Mode mode;
  std::string socket;
  Board& board;
};

}  // namespace cuev::chaos
