#include "daemon/registry.hpp"

#include <fmt/format.h>
#include <algorithm>
#include <cuev/errors.hpp>

#include "daemon/log.hpp"
#include "support/text.hpp"

namespace cuev::daemon {
namespace {

using proto::Health;
using proto::Kind;
using support::quote;

std::string describe(Kind kind, const Backing* backing) {
  if (kind == Kind::counter) return "a counter";
  if (kind == Kind::channel) return "a channel";
  if (kind == Kind::ipc) return fmt::format("an ipc event on {}", backing->gpu);
  return fmt::format("a buffer of {} bytes on {}", backing->bytes,
                     backing->gpu.empty() ? "the host" : backing->gpu);
}

bool matches(const proto::Request& request, Kind kind, const Backing* backing) {
  if (kind != request.kind || kind == Kind::channel) return false;
  if (kind == Kind::counter) return true;
  return backing->gpu == request.gpu && (kind == Kind::ipc || backing->bytes == request.bytes);
}

}  // namespace

Registry::Registry(TableOwner& table, Liveness alive) : table_(table), alive_(std::move(alive)) {}

void Registry::add_client(ClientId client, proto::ProcessInfo who) {
  const std::uint32_t client_entry = table_.take_client_entry(who);
  clients_.emplace(client, Client{std::move(who), client_entry});
  touch(Section::clients, client);
}

void Registry::remove_client(ClientId client) {
  const auto found = clients_.find(client);
  if (found == clients_.end()) return;
  // One death is a death of all its holds, so the ones that closed go first and cannot have the last word.
  std::vector<Hold*> holds;
  for (auto& [id, hold] : found->second.holds) holds.push_back(&hold);
  std::partition(holds.begin(), holds.end(), [&](const Hold* hold) {
    return hold->object->is_event() && table_.table().holder(hold->holder).leaving != 0;
  });
  for (Hold* hold : holds) release(*hold, Leaving::gone);
  table_.free_client_entry(found->second.client_entry);
  clients_.erase(found);
  touch(Section::clients, client);
}

std::optional<Answer> Registry::create_existing(ClientId client, const proto::Request& request) {
  Object* object = request.name ? find_by_name(*request.name) : nullptr;
  if (object == nullptr || (request.kind == Kind::channel && gives_way(*object))) return std::nullopt;
  if (!request.exist_ok || !matches(request, object->kind, object->backing.get())) {
    throw AlreadyExists(
        fmt::format("the name is taken by {}{}", describe(object->kind, object->backing.get()),
                    request.exist_ok                ? ", which is not what was asked for; choose another name"
                    : request.kind == Kind::channel ? "; open it, or choose another name"
                                                    : "; open it, set exist_ok, or choose another name"));
  }
  if (request.timing && !object->has_timing()) {
    throw AlreadyExists("the name is taken by an event without timing; choose another name");
  }
  check_can_hold(client, request);
  return add_hold(client, request, *object);
}

Answer Registry::create(ClientId client, const proto::Request& request, BackingPtr backing) {
  if (auto existing = create_existing(client, request)) return std::move(*existing);
  check_can_hold(client, request);
  if (request.channel != 0) return join_as_consumer(client, request, std::move(backing));
  auto parts = request.kind == Kind::channel ? find_parts(request) : nullptr;
  // Only now, so that a create that fails leaves the name where it is.
  if (Object* predecessor = parts && request.name ? find_by_name(*request.name) : nullptr)
    unname(*predecessor);
  Object& object = add_object(request, std::move(backing));
  object.parts = std::move(parts);
  if (object.parts) adopt_parts(object);
  return add_hold(client, request, object);
}

Registry::Object& Registry::add_object(const proto::Request& request, BackingPtr backing) {
  const std::uint64_t id = ++last_id_;
  const auto ref = noun(request.kind) == "event" ? table_.take_slot(id) : proto::EventRef{.generation = id};
  if (request.kind == Kind::ipc) {
    table_.table().handle(ref.slot) = backing->handle;
    if (!backing->exported_event) table_.table().issue(ref.slot).handle_state = proto::HandleState::withdrawn;
  }

  Object& object = objects_[id];
  object.ref = ref;
  object.name = request.name ? *request.name : make_up_name(id);
  object.backing = std::move(backing);
  object.kind = request.kind;

  names_.emplace(object.name, &object);
  if (log::enabled(log::Level::debug)) {
    log::debug("created {}, {}", quote(object.name), describe(object.kind, object.backing.get()));
  }
  return object;
}

std::optional<Answer> Registry::open(ClientId client, const proto::Request& request) {
  if (request.channel != 0) return join_as_producer(client, request);
  Object* object = request.name ? find_by_name(*request.name) : find_by_id(request.table, request.object);
  if (object == nullptr || (object->backing && object->backing->is_lost)) return std::nullopt;
  if (noun(object->kind) != noun(request.kind)) {
    throw InvalidArgument(fmt::format("it is {}; use open_{}", describe(object->kind, object->backing.get()),
                                      noun(object->kind)));
  }
  if (request.name && is_over_for(client, *object)) return std::nullopt;
  check_can_hold(client, request);
  Answer answer = add_hold(client, request, *object);
  if (ChannelParts* parts = object->parts.get(); parts != nullptr && request.wait) {
    answer.reply.is_early = !parts->shape.latest && !parts->had_producer;
    if (answer.reply.is_early) ++parts->early_openers;
  }
  if (const auto token = tokens_.find(request.token);
      token != tokens_.end() && token->second.object == object) {
    tokens_.erase(token);
    touch(Section::tokens, request.token);
    --object->users;
    object->holds.back()->used_token = true;
    answer.used_token = request.token;
  }
  return answer;
}

void Registry::close(ClientId client, std::uint64_t hold, bool linger) {
  auto& holds = clients_.at(client).holds;
  const auto found = holds.find(hold);
  if (found == holds.end()) return;
  if (linger) return give_up_name(found->second);
  release(found->second, Leaving::closed);
  holds.erase(found);
}

void Registry::cancel(ClientId client, const proto::Request& request, Clock::time_point now) {
  auto node = clients_.at(client).holds.extract(request.hold);
  if (!node) return;
  Hold& hold = node.mapped();
  if (hold.set_keep) set_keep(*hold.object, false);
  if (hold.used_token) add_token(request.token, *hold.object, now);
  release(hold, Leaving::cancelled);
}

void Registry::note_broken(ClientId client, std::uint64_t hold) {
  const auto& holds = clients_.at(client).holds;
  const auto found = holds.find(hold);
  if (found == holds.end() || !found->second.object->is_event()) return;
  if (state_of(*found->second.object).broken()) quarantine(found->second, "can record no more");
}

void Registry::lose_exporter(const void* helper, const proto::ProcessInfo& who) {
  for (auto& [id, object] : objects_) {
    if (object.kind == Kind::ipc && object.backing->helper == helper) lose_handle(object, who);
  }
}

void Registry::lose_handle(Object& event, proto::ProcessInfo who) {
  if (state_of(event).withdraw_handle() || state_of(event).broken()) return;
  who.reason = proto::BreakReason::took_the_handle;
  state_of(event).break_for_good(who);
  quarantine(event, who, "exported it, and has ended");
}

std::uint64_t Registry::share(ClientId client, std::uint64_t hold, Clock::time_point now) {
  const auto& holds = clients_.at(client).holds;
  const auto found = holds.find(hold);
  if (found == holds.end()) throw Closed("it is closed");
  if (tokens_.size() >= kMaxTokens) {
    throw LimitExceeded(
        fmt::format("{} tokens are waiting to be opened; open them, or let them expire", kMaxTokens));
  }
  add_token(++last_id_, *found->second.object, now);
  return last_id_;
}

void Registry::add_token(std::uint64_t id, Object& object, Clock::time_point now) {
  if (tokens_.emplace(id, Token{&object, now + kTokenLife}).second) ++object.users;
  touch(object);
  touch(Section::tokens, id);
}

void Registry::remove(std::string_view name) {
  Object* object = find_by_name(name);
  if (object == nullptr) throw NotFound("nothing has that name");
  unname(*object);
}

void Registry::unname(Object& object) {
  set_keep(object, false);
  drop_name(object);
  free_if_unused(object);
}

void Registry::tick(Clock::time_point now) {
  while (!tokens_.empty() && tokens_.begin()->second.expires <= now) {
    touch(Section::tokens, tokens_.begin()->first);
    let_go_of(tokens_.extract(tokens_.begin()).mapped().object);
  }
  std::erase_if(unrecorded_, [&](const auto& entry) {
    const bool settled = settle_unrecorded(*entry.first, entry.second);
    if (settled) touch(*entry.first);
    return settled;
  });
  for (auto entry = broken_.begin(); entry != broken_.end();) {
    Object& object = *entry->first;
    state_of(object).release_streams();
    const std::size_t writers = entry->second.late_writers.size();
    const bool is_over = quarantine_is_over(entry->second, now);
    if (entry->second.late_writers.size() != writers) touch(object);
    if (is_over && !object.in_use()) {
      entry = broken_.erase(entry);
      free_if_unused(object);
    } else {
      ++entry;
    }
  }
}

bool Registry::quarantine_is_over(Quarantine& quarantine, Clock::time_point now) const {
  std::erase_if(quarantine.late_writers, [&](ClientId writer) { return !alive_.family(writer); });
  if (!quarantine.late_writers.empty()) return false;
  if (!quarantine.safe_from) quarantine.safe_from = now + kTeardownGrace;
  return now >= *quarantine.safe_from;
}

Registry::Object* Registry::find_by_name(std::string_view name) {
  proto::check_name(name);
  const auto found = names_.find(name);
  if (found == names_.end()) return nullptr;
  // News of a close or a death may still be on its way, and a new run must never be given an old run's
  // object.
  Object& object = *found->second;
  const auto holds_name = [&](const Hold* hold) { return hold->holds_name && !has_left(*hold); };
  const bool held = std::any_of(object.holds.begin(), object.holds.end(), holds_name);
  const bool broken = object.is_event() && state_of(object).broken();
  if (!broken && (object.keep || (held && !is_spent(object)))) return &object;
  drop_name(object);
  free_if_unused(object);
  return nullptr;
}

bool Registry::has_left(const Hold& hold) const {
  return (hold.object->is_event() && table_.table().holder(hold.holder).leaving != 0) ||
         !alive_.process(hold.client);
}

Registry::Object* Registry::find_by_id(std::uint64_t table, std::uint64_t id) {
  const auto found = objects_.find(id);
  if (table != table_.id() || found == objects_.end()) return nullptr;
  Object& object = found->second;
  return object.in_use() || object.named ? &object : nullptr;
}

std::string Registry::make_up_name(std::uint64_t id) const {
  std::string name = fmt::format("unnamed/{:x}-{}", table_.id() & 0xffffff, id);
  while (names_.contains(name)) name += '+';
  return name;
}

void Registry::check_can_hold(ClientId client, const proto::Request& request) const {
  if (clients_.at(client).holds.contains(request.id)) throw InvalidArgument("the request's id is in use");
  if (noun(request.kind) == "event") table_.require_holder_entry();
}

Answer Registry::add_hold(ClientId client, const proto::Request& request, Object& object) {
  Answer answer{{.id = request.id, .object = object.id(), .name = object.name, .kind = object.kind}};
  proto::Reply& reply = answer.reply;
  touch(object);
  // Such a client would go on using the handle after the others had stopped.
  if (object.kind == Kind::ipc && request.version < 2 && !state_of(object).give_out_handle()) reply.needs = 2;
  if (object.backing) reply.gpu = object.backing->gpu;
  if (object.is_event()) {
    reply.slot = object.ref.slot;
    reply.base = object.ref.base;
    reply.holder = table_.take_holder_entry(client, clients_.at(client).client_entry, object.ref);
    reply.timing = object.has_timing();
    if (request.recorder) state_of(object).join(table_.table().holder(reply.holder));
  } else {
    reply.bytes = object.backing->bytes;
  }
  if (object.backing && object.backing->memory) answer.fd = {object.backing, &object.backing->memory};
  if (object.parts) {
    reply.shape = object.parts->shape;
    reply.ready = object.parts->ready->id();
    reply.buffer = object.parts->buffer->id();
  }
  Hold& hold = clients_.at(client)
                   .holds.emplace(request.id, Hold{&object, client, request.id, reply.holder})
                   .first->second;
  object.holds.push_back(&hold);
  hold.created = request.op == proto::Op::create;
  hold.set_keep = hold.created && request.keep && !object.keep;
  if (hold.set_keep) set_keep(object, true);
  return answer;
}

void Registry::set_keep(Object& object, bool keep) {
  touch(object);
  object.keep = keep;
  if (object.is_event()) table_.table().issue(object.ref.slot).keep = keep ? 1 : 0;
  if (object.ending == Health::closed) update_health(object);
}

void Registry::update_health(const Object& object) {
  const auto records = [&](const Hold* hold) { return table_.table().holder(hold->holder).recorder != 0; };
  state_of(object).end_without_recorder(
      object.keep && object.ending == Health::closed ? Health::open : object.ending,
      [&] { return std::any_of(object.holds.begin(), object.holds.end(), records); });
}

void Registry::give_up_name(Hold& hold) {
  hold.holds_name = false;
  Object& object = *hold.object;
  touch(object);
  const auto holds_name = [](const Hold* other) { return other->holds_name; };
  if (!object.keep && std::none_of(object.holds.begin(), object.holds.end(), holds_name)) drop_name(object);
}

void Registry::release(Hold& hold, Leaving how) {
  Object& object = *hold.object;
  give_up_name(hold);
  object.holds.erase(std::find(object.holds.begin(), object.holds.end(), &hold));
  note_unrecorded_departure(hold, how);
  if (object.parts) forget_description(hold);
  if (object.is_event()) leave_event(hold, how);
  if (role_buffers_.contains(&hold)) leave_role(hold, how);
  free_if_unused(object);
}

Health Registry::ending_of(const Hold& hold, Leaving how) const {
  const bool asked = how == Leaving::closed;
  const bool closed = hold.object->is_event() ? table_.table().holder(hold.holder).has_closed(asked) : asked;
  return closed ? Health::closed : Health::lost;
}

void Registry::leave_event(const Hold& hold, Leaving how) {
  Object& object = *hold.object;
  const proto::ProcessInfo& who = clients_.at(hold.client).who;
  const proto::HolderEntry& holder = table_.table().holder(hold.holder);
  if (state_of(object).break_if_unfinished(table_.table(), hold.holder, who)) {
    quarantine(hold, "left with a record unfinished").late_writers.push_back(hold.client);
  } else if (state_of(object).broken() && !broken_.contains(&object)) {
    quarantine(hold, "left it so");  // whoever broke it died before saying so
  } else if (holder.recorder != 0) {
    if (how != Leaving::cancelled) {
      object.ending = ending_of(hold, how);
      state_of(object).blame(who);
    }
    update_health(object);
  }
  table_.free_holder_entry(hold.holder);
}

Registry::Quarantine& Registry::quarantine(const Hold& hold, const char* cause) {
  return quarantine(*hold.object, clients_.at(hold.client).who, cause);
}

Registry::Quarantine& Registry::quarantine(Object& object, const proto::ProcessInfo& who, const char* cause) {
  if (!broken_.contains(&object)) {
    log::warn("{} is broken: pid {} ({}) {}", quote(object.name), who.pid, support::printable(who.program),
              cause);
  }
  Quarantine& entry = broken_[&object];
  entry.safe_from.reset();
  drop_name(object);
  state_of(object).wake();
  return entry;
}

void Registry::drop_name(Object& object) {
  touch(object);
  if (std::exchange(object.named, false)) names_.erase(object.name);
}

void Registry::free_if_unused(Object& object) {
  touch(object);
  if (object.in_use() || object.named || broken_.contains(&object)) return;
  if (object.is_event()) table_.free_slot(object.ref.slot);
  const auto parts = std::move(object.parts);
  ring_uses_.erase(&object);
  unrecorded_.erase(&object);
  objects_.erase(object.id());
  if (parts) let_go_of_parts(*parts);
}

void Registry::let_go_of(Object* object) {
  if (object == nullptr) return;
  --object->users;
  free_if_unused(*object);
}

}  // namespace cuev::daemon
