#include "client/event/core/event_core.hpp"

#include "client/event/core/context_mapping.hpp"

namespace cuev::detail {
namespace {

proto::HolderEntry unused_holder_entry;

}  // namespace

EventCore::EventCore(const OpenResult& opened, std::shared_ptr<const EventWording> wording)
    : OpenObject(opened),
      details_(opened.details<proto::EventDetails>()),
      state_(session().table(), ref()),
      holder_(holder_index() == kNoHolder ? unused_holder_entry : session().table().holder(holder_index())),
      sinks_(table_id(), object(), name()),
      queued_waits_(session().table(), state_, holder_index(), id()),
      contexts_(session().service<ContextMappings>()),
      wording_(std::move(wording)) {}

// A fast GPU can complete a ticket before its recorder has advanced `issued`.
std::uint64_t EventCore::issued() const {
  const std::uint64_t issued = state_.issued();
  return std::max(issued, completed());
}

bool EventCore::has_answer_for(std::uint64_t ticket) const noexcept {
  const proto::Progress progress = state_.observe();
  return progress.completed >= ticket || progress.health != proto::Health::open || closed() || is_cut_off();
}

bool EventCore::has_pending_record() const {
  const proto::Progress progress = state_.observe();
  return progress.health != proto::Health::broken && holder_.last_ticket > progress.completed;
}

bool EventCore::may_have_record_after(std::uint64_t order) const {
  return record_order_.deferred > 0 ||
         (holder_.last_ticket > state_.observe().completed && record_order_.last >= order);
}

// Whoever broke it first may have stopped before closing the gates.
void EventCore::break_for(const proto::ProcessInfo& who) {
  if (state_.broken()) return state_.release_streams();
  state_.break_for_good(who);
  session().send_broken(id());
}

void EventCore::break_for(proto::BreakReason reason) {
  proto::ProcessInfo who = proto::holder_of(session().table(), holder_index());
  who.reason = reason;
  break_for(who);
}

// A waiter's failure is nothing to the others.
void EventCore::mark_failed(std::string_view cause) const {
  if (holder_index() == kNoHolder || !session().table().layout().has_gates || holder_.failed != 0) return;
  if (holder_.recorder != 0 || (holder_.has_waited == 0 && state_.issued() == 0))
    state_.note_failure(proto::holder_of(session().table(), holder_index()).pid, cause);
  holder_.failed = 1;
}

void EventCore::wake_callers() const {
  if (has_callers()) state_.wake();
}

}  // namespace cuev::detail
