#include "client/wait_note.hpp"

#include <fmt/format.h>
#include "client/warnings.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

using proto::Subject;

// A caller that times out and asks for the same again within this is still in one wait.
constexpr proto::Centiseconds kLongestBreak{10};

}  // namespace

void EventHold::Note::show(support::Clock::time_point started) {
  proto::HolderEntry& holder = hold_.holder_;
  if (!since_) {
    const auto& last = hold_.last_note_;
    const std::uint32_t start = proto::moment(started);
    const bool resumes = last.ticket == wish_.ticket && start - last.until <= kLongestBreak.count();
    since_ = resumes ? last.since.load() : start;
  }
  if (holder.waiting_for.load(std::memory_order_relaxed) != 0 &&
      std::pair(holder.waiting_in_loop != 0, holder.waiting_since.load()) <= std::pair(in_loop_, *since_)) {
    return;
  }
  shown_ = true;
  holder.waiting_since.store(*since_, std::memory_order_relaxed);
  holder.waiting_subject.store(wish_.subject, std::memory_order_relaxed);
  holder.waiting_in_loop.store(in_loop_ ? 1 : 0, std::memory_order_relaxed);
  holder.waiting_for = wish_.ticket;
}

void EventHold::Note::keep_up(Pacer& pacer) {
  show(pacer.started());
  // A library that describes its waits may make one in slices, where its user asked for no timeout.
  const bool is_overdue_now =
      hold_.described_wait().empty()
          ? pacer.is_newly_overdue()
          : since_ && is_overdue(proto::Centiseconds(proto::moment(support::Clock::now()) - *since_)) &&
                hold_.last_note_.logged_since.exchange(*since_) != *since_;
  if (is_overdue_now) warn_of_long_wait(hold_.explain(wish_));
}

void EventHold::Note::take_down() {
  std::uint64_t shown = wish_.ticket;
  if (shown_) hold_.holder_.waiting_for.compare_exchange_strong(shown, 0);
  auto& last = hold_.last_note_;
  last.since.store(*since_, std::memory_order_relaxed);
  last.until.store(proto::moment(support::Clock::now()), std::memory_order_relaxed);
  last.ticket.store(wish_.ticket, std::memory_order_release);
}

EventHold::Vigil::Vigil(Need need, const char* action, bool in_loop)
    : need_(std::move(need)),
      call_(*need_.event, std::nothrow),
      span_(need_.event->audience_, in_loop ? Span::Kind::wait_in_loop : Span::Kind::wait, action,
            need_.wish.subject == Subject::ticket ? need_.wish.ticket : 0) {
  if (!need_.event->closed()) note_.emplace(*need_.event, need_.wish, in_loop);
}

EventHold::Vigil::~Vigil() {
  if (!is_kept() || !need_.event->audience_.present) return;
  const proto::EventState& state = need_.event->state_;
  const std::uint64_t reached = need_.stage == Stage::issued ? state.issued() : state.observe().completed;
  if (need_.wish.subject == Subject::ticket ? reached >= need_.wish.ticket
                                            : std::uncaught_exceptions() == exceptions_at_start_) {
    span_.succeed();
  }
}

void EventHold::Vigil::show(support::Clock::time_point started) {
  if (note_) note_->show(started);
}

void EventHold::Vigil::keep_up(Pacer& pacer) {
  if (note_) note_->keep_up(pacer);
}

std::string EventHold::explain(Wish wish) const {
  if (const std::string described = described_wait(); !described.empty())
    return support::printable(described);
  const bool pending = state_.issued() >= wish.ticket;
  const char* why = pending ? ", which its stream has not reached" : ", which nobody has recorded";
  if (wish.subject == Subject::turn)
    return fmt::format("its turn to record {}, while another thread or process is inside record", describe());
  if (!is_in_channel()) return fmt::format("ticket {} of {}{}", wish.ticket, describe(), why);

  const std::string channel = describe_channel();
  if (wish.subject == Subject::consumers)
    return fmt::format("{} to have {} consumer(s)", channel, wish.ticket);
  if (wish.subject == Subject::own_slot)
    return fmt::format("a slot of {}, which the producer itself holds", channel);
  if (!name().ends_with("#ready")) return fmt::format("a slot of {}, which a consumer holds", channel);
  return fmt::format("message {} of {}{}", wish.ticket, channel, pending ? why : ", which is not published");
}

}  // namespace cuev::detail
