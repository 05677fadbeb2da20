// How a long wait shows from outside: in the table, where cuevctl and the other holders see it, and in the
// log.
#pragma once

#include "client/event_hold.hpp"

namespace cuev::detail {

// The hold must be in a `Call`. Of several waits on one hold, a thread's shows before a loop's, and then the
// oldest.
class EventHold::Note {
 public:
  Note(EventHold& hold, Wish wish, bool in_loop = false) : hold_(hold), wish_(wish), in_loop_(in_loop) {
    hold.holder_.has_waited.store(1, std::memory_order_relaxed);
  }
  Note(const Note&) = delete;
  Note& operator=(const Note&) = delete;
  ~Note() {
    if (since_) take_down();
  }

  // Call it now and then, since another wait's end takes this one's note away.
  void show(support::Clock::time_point started);

  // The same, and logs the wait once it is overdue.
  void keep_up(Pacer& pacer);

 private:
  void take_down();

  EventHold& hold_;
  Wish wish_;
  bool in_loop_;
  bool shown_ = false;
  std::optional<std::uint32_t> since_;
};

// What a wait that is not inside one of the event's own calls is held up by.
struct Need {
  std::shared_ptr<EventHold> event;  // null if that cannot be told just now
  Wish wish = {};
  bool is_announced = false;  // nothing but a change of that event can end it
  EventHold::Stage stage = EventHold::Stage::completed;

  bool operator==(const Need&) const = default;
};

// Such a wait, for as long as its need stays the same. On a closed hold it does nothing.
class EventHold::Vigil {
 public:
  Vigil(Need need, const char* action, bool in_loop);
  Vigil(const Vigil&) = delete;
  Vigil& operator=(const Vigil&) = delete;
  ~Vigil();

  [[nodiscard]] const Need& need() const { return need_; }

  // Whether the hold was open, so that its slot and holder entry stay its own.
  [[nodiscard]] bool is_kept() const { return note_.has_value(); }

  void show(support::Clock::time_point started);
  void keep_up(Pacer& pacer);

 private:
  Need need_;
  Call call_;
  Span span_;
  std::optional<Note> note_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace cuev::detail
