#include <cuev/waitable.hpp>
#include <mutex>

#include "client/base/moved_from.hpp"
#include "client/process/fork.hpp"
#include "support/event_fd.hpp"

namespace cuev {

class detail::ReadyFd {
 public:
  explicit ReadyFd(const Waitable& waitable) : waitable_(waitable) { reset(waitable); }

  [[nodiscard]] int fd() const { return shared_->ready.fd(); }
  [[nodiscard]] const Waitable& waitable() const { return waitable_; }

  void reset(const Waitable& waitable) {
    if (generation_.is_inherited())
      throw Closed("this Pollable came through a fork, and stays with the parent; make another");
    subscription_.cancel();
    waitable_ = waitable;
    subscription_ =
        waitable_.on_ready([shared = shared_, turn = shared_->start_turn()] { shared->signal(turn); });
  }

 private:
  // An earlier turn's callback may still be under way.
  struct Shared {
    std::uint64_t start_turn() {
      const std::lock_guard lock(mutex);
      ready.drain();
      return ++turn;
    }

    void signal(std::uint64_t for_turn) {
      const std::lock_guard lock(mutex);
      if (for_turn == turn) ready.signal();
    }

    support::EventFd ready;
    std::mutex mutex;
    std::uint64_t turn = 0;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  ForkGeneration generation_;
  Waitable waitable_;
  Subscription subscription_;
};

Pollable::Pollable(const Waitable& waitable) : ready_fd_(std::make_unique<detail::ReadyFd>(waitable)) {}
Pollable::Pollable(Pollable&& other) noexcept = default;
Pollable& Pollable::operator=(Pollable&& other) noexcept = default;
Pollable::~Pollable() = default;

int Pollable::fd() const { return detail::unless_moved_from(ready_fd_).fd(); }

void Pollable::reset() { reset(detail::unless_moved_from(ready_fd_).waitable()); }

void Pollable::reset(const Waitable& waitable) { detail::unless_moved_from(ready_fd_).reset(waitable); }

}  // namespace cuev
