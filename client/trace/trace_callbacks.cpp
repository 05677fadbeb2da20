#include "client/trace/trace_callbacks.hpp"

#include <pthread.h>

#include <cuev/errors.hpp>
#include <mutex>
#include <vector>

#include "client/base/callback.hpp"

namespace cuev {
namespace {

struct TraceSubscriber {
  explicit TraceSubscriber(std::function<void(const TraceEntry&)> function) : callback(std::move(function)) {
    ++detail::trace_subscribers;
  }
  TraceSubscriber(const TraceSubscriber&) = delete;
  TraceSubscriber& operator=(const TraceSubscriber&) = delete;
  ~TraceSubscriber() { --detail::trace_subscribers; }

  std::function<void(const TraceEntry&)> callback;
};

using TraceSubscribers = std::vector<std::weak_ptr<TraceSubscriber>>;

// A list is replaced and never changed, so callbacks run without the lock. This is never destroyed, because
// events are still traced during exit.
struct TraceRegistry {
  std::mutex mutex;
  std::shared_ptr<const TraceSubscribers> subscribers = std::make_shared<TraceSubscribers>();
};

TraceRegistry& trace_registry() {
  static TraceRegistry* const instance = [] {
    const auto unlock = [] { trace_registry().mutex.unlock(); };
    auto* made = new TraceRegistry;
    ::pthread_atfork([] { trace_registry().mutex.lock(); }, unlock, unlock);
    return made;
  }();
  return *instance;
}

}  // namespace

Subscription on_trace(std::function<void(const TraceEntry&)> callback) {
  if (!callback) throw InvalidArgument("on_trace needs a callback");
  auto subscriber = std::make_shared<TraceSubscriber>(std::move(callback));
  const std::lock_guard lock(trace_registry().mutex);
  auto list = std::make_shared<TraceSubscribers>(*trace_registry().subscribers);
  std::erase_if(*list, [](const auto& known) { return known.expired(); });
  list->push_back(subscriber);
  trace_registry().subscribers = std::move(list);
  return Subscription(std::move(subscriber));
}

struct detail::TraceDeferral::Entries {
  std::vector<std::pair<TraceEntry, std::string>> with_names;
};

void detail::TraceDeferral::defer(const TraceEntry& entry) noexcept {
  try {
    if (deferred == nullptr) deferred = new Entries;
    deferred->with_names.emplace_back(entry, entry.name);
  } catch (const std::bad_alloc&) {
    return;  // the entry is left out
  }
}

void detail::TraceDeferral::emit_deferred() noexcept {
  const std::unique_ptr<Entries> entries(std::exchange(deferred, nullptr));
  for (auto& [entry, name] : entries->with_names) {
    entry.name = name;
    emit(entry);
  }
}

void detail::emit(const TraceEntry& entry) noexcept {
  thread_local bool inside_callback = false;
  if (inside_callback) return;
  if (TraceDeferral::depth > 0) return TraceDeferral::defer(entry);
  std::unique_lock lock(trace_registry().mutex);
  const auto list = trace_registry().subscribers;
  lock.unlock();
  inside_callback = true;
  for (const auto& known : *list) {
    if (const auto subscriber = known.lock()) call_contained("an on_trace", subscriber->callback, entry);
  }
  inside_callback = false;
}

}  // namespace cuev
