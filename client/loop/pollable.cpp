#include <sys/eventfd.h>

#include <cuev/waitable.hpp>
#include <mutex>

#include "support/standard_fds.hpp"
#include "support/system_error.hpp"

namespace cuev {

class detail::Doorbell {
 public:
  explicit Doorbell(const Waitable& waitable) : waitable_(waitable) {
    const support::StandardFdsFilled filled;
    shared_->fd.reset(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!shared_->fd) support::throw_errno("create a descriptor to poll");
    reset(waitable);
  }

  [[nodiscard]] int fd() const { return shared_->fd.get(); }
  [[nodiscard]] const Waitable& waitable() const { return waitable_; }

  void reset(const Waitable& waitable) {
    if (::getpid() != owner_)
      throw Closed("this Pollable came through a fork, and stays with the parent; make another");
    subscription_.cancel();
    waitable_ = waitable;
    subscription_ =
        waitable_.on_ready([shared = shared_, turn = shared_->start_turn()] { shared->ring(turn); });
  }

 private:
  // An earlier turn's callback may still be under way.
  struct Shared {
    std::uint64_t start_turn() {
      const std::lock_guard lock(mutex);
      eventfd_t wakes = 0;
      ::eventfd_read(fd.get(), &wakes);
      return ++turn;
    }

    void ring(std::uint64_t for_turn) {
      const std::lock_guard lock(mutex);
      if (for_turn == turn) ::eventfd_write(fd.get(), 1);
    }

    support::UniqueFd fd;
    std::mutex mutex;
    std::uint64_t turn = 0;
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  pid_t owner_ = ::getpid();
  Waitable waitable_;
  Subscription subscription_;
};

namespace {

detail::Doorbell& usable(const std::unique_ptr<detail::Doorbell>& doorbell) {
  if (!doorbell) throw Closed("this object has been moved from; use the one that it was moved to");
  return *doorbell;
}

}  // namespace

Pollable::Pollable(const Waitable& waitable) : doorbell_(std::make_unique<detail::Doorbell>(waitable)) {}
Pollable::Pollable(Pollable&& other) noexcept = default;
Pollable& Pollable::operator=(Pollable&& other) noexcept = default;
Pollable::~Pollable() = default;

int Pollable::fd() const { return usable(doorbell_).fd(); }

void Pollable::reset() { reset(usable(doorbell_).waitable()); }

void Pollable::reset(const Waitable& waitable) { usable(doorbell_).reset(waitable); }

}  // namespace cuev
