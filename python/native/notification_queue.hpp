// The one way from the library's callbacks to Python. They run on threads that must not ask for the GIL, so
// they only queue a notification, and Python polls the queue's descriptor.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "python/native/bindings.hpp"
#include "support/event_fd.hpp"

namespace cuev::python {

// The error of an `on_broken` callback, on its way to the program.
class PendingError {
 public:
  explicit PendingError(const PeerLost& error) : throw_error_(binding::throw_later(error)) {}

  // Returns the Python exception. From now on the library takes the program to know of the error.
  [[nodiscard]] nb::object deliver() const {
    try {
      throw_error_();
    } catch (const PeerLost& error) {
      return to_python_exception(error);
    }
    throw std::logic_error("a pending error was not thrown");
  }

 private:
  std::function<void()> throw_error_;
};

class NotificationQueue {
 public:
  // The subscriber's key, and for `notify_when_broken` the error.
  using Notification = std::pair<std::uint64_t, std::optional<PendingError>>;

  // Readable while there are notifications.
  [[nodiscard]] int fd() const { return state_->wakeup->fd(); }

  [[nodiscard]] Subscription notify_when_ready(const Waitable& waitable, std::uint64_t key) const {
    return waitable.on_ready([state = state_, key] { state->push({key, std::nullopt}); });
  }

  template <class Breakable>
  [[nodiscard]] Subscription notify_when_broken(const Breakable& object, std::uint64_t key) const {
    const auto push = [state = state_, key](const PeerLost& error) {
      state->push({key, PendingError(error)});
    };
    return without_gil([&] { return object.on_broken(binding::Forwarder{push}); });
  }

  [[nodiscard]] std::vector<Notification> take_all() const {
    const std::lock_guard lock(state_->mutex);
    state_->wakeup->drain();
    return std::exchange(state_->notifications, {});
  }

  // For a forked child, which must not use the queue afterwards. It takes no lock, which may be held for
  // good.
  void close_inherited() { state_->wakeup.reset(); }

 private:
  // The callbacks share it, since one may be under way when Python drops the queue.
  struct State {
    void push(Notification notification) {
      const std::lock_guard lock(mutex);
      notifications.push_back(std::move(notification));
      wakeup->signal();
    }

    std::optional<support::EventFd> wakeup{std::in_place};
    std::mutex mutex;
    std::vector<Notification> notifications;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Gives the class of something that can break its `notify_when_broken`.
template <class Breakable>
void bind_notify_when_broken(nb::class_<Breakable>& bound) {
  bound.def(
      "notify_when_broken",
      [](const Breakable& self, const NotificationQueue& queue, std::uint64_t key) {
        return queue.notify_when_broken(self, key);
      },
      "queue"_a, "key"_a);
}

}  // namespace cuev::python
