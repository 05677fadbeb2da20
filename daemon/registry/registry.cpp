#include "daemon/registry/registry.hpp"

#include <algorithm>
#include <cuev/errors.hpp>

#include "daemon/registry/name_lookup.hpp"
#include "support/format.hpp"

namespace cuev::daemon {
namespace {

using proto::Kind;

bool is_what_was_asked(const Object& object, const proto::Create& create) {
  if (object.kind != create.kind || object.parts || object.queue) return false;
  if (object.kind == Kind::counter) return true;
  return object.resources->gpu == create.gpu &&
         (object.kind == Kind::ipc || object.resources->bytes == create.bytes);
}

[[noreturn]] void throw_name_taken(const Object& object, const char* advice) {
  throw AlreadyExists(support::format("the name is taken by {}{}", description_of(object), advice));
}

// Throws if it is there, but not what the client takes it for.
bool can_open_as(Kind kind, const Object* object) {
  if (object == nullptr || (object->resources && object->resources->is_lost)) return false;
  if (noun(object->kind) == noun(kind)) return true;
  throw InvalidArgument(
      support::format("it is {}; use open_{}", description_of(*object), noun(object->kind)));
}

void check_can_join(Kind kind) {
  if (noun(kind) != "event") throw InvalidArgument("only an event can join a channel");
}

proto::Opened& opened_in(Response& response) { return std::get<proto::Opened>(response.reply.answer); }

}  // namespace

std::optional<Response> Registry::create_existing(const Requester& from, const proto::Create& create) {
  Object* object = create.name ? find_by_name(state_, *create.name) : nullptr;
  if (object == nullptr) return std::nullopt;
  if (!create.exist_ok) throw_name_taken(*object, "; open it, set exist_ok, or choose another name");
  if (!is_what_was_asked(*object, create))
    throw_name_taken(*object, ", which is not what was asked for; choose another name");
  if (create.timing && !object->has_timing()) {
    throw AlreadyExists("the name is taken by an event without timing; choose another name");
  }
  check_can_open(from, create.kind);
  return add_opening(from, *object, {.recorder = create.recorder, .created = true, .keep = create.keep});
}

Response Registry::create(const Requester& from, const proto::Create& create, ResourcesPtr resources) {
  if (auto existing = create_existing(from, create)) return std::move(*existing);
  check_can_open(from, create.kind);
  Object& object = state_.objects.add(create.kind, create.name, std::move(resources));
  return add_opening(from, object, {.recorder = create.recorder, .created = true, .keep = create.keep});
}

void Registry::check_channel_name(const std::optional<std::string>& name) {
  const Object* object = name ? find_by_name(state_, *name) : nullptr;
  if (object != nullptr && !state_.channels.is_replaceable(*object))
    throw_name_taken(*object, "; open it, or choose another name");
}

Response Registry::create_channel(const Requester& from, const proto::CreateChannel& create,
                                  ResourcesPtr ring) {
  check_channel_name(create.name);
  check_can_open(from, Kind::channel);
  Object& ready = state_.channels.find_part(create.table, create.ready, Kind::counter);
  Object& buffer = state_.channels.find_part(create.table, create.buffer, Kind::buffer);
  ChannelParts parts{create.shape, &ready, &buffer, create.has_cursors};
  state_.channels.check_parts(parts);
  // Only now, so that a create that fails leaves the name where it is.
  if (Object* predecessor = create.name ? find_by_name(state_, *create.name) : nullptr)
    state_.objects.remove_name(*predecessor);
  Object& channel = state_.objects.add(Kind::channel, create.name, std::move(ring));
  state_.channels.attach_parts(channel, std::move(parts));
  return add_opening(from, channel, {.created = true, .keep = create.keep});
}

std::optional<Response> Registry::open_existing_queue(const Requester& from,
                                                      const proto::CreateQueue& create) {
  Object* object = create.name ? find_by_name(state_, *create.name) : nullptr;
  // Or its consumer would wait for ever at a new, empty one.
  if (create.name && state_.objects.lost_names().forget(*create.name))
    throw NotFound("its items are gone, and the next try makes a new queue" +
                   proto::NameHints{.was_lost = true}.text());
  if (object == nullptr) return std::nullopt;
  if (!object->queue) throw_name_taken(*object, "; choose another name");
  check_can_open(from, Kind::queue);
  QueueStore::set_limits(*object, create.limits);
  return add_opening(from, *object, {});
}

Response Registry::create_queue(const Requester& from, const proto::CreateQueue& create,
                                ResourcesPtr control) {
  check_can_open(from, Kind::queue);
  Object& queue = state_.objects.add(Kind::queue, create.name, std::move(control));
  state_.queues.add(queue);
  QueueStore::set_limits(queue, create.limits);
  return add_opening(from, queue, {.created = true, .keep = create.name.has_value()});
}

std::uint32_t Registry::attach_segment(ClientId client, const proto::AttachSegment& attach) {
  const auto opened_as = [&](std::uint64_t id, Kind kind) {
    const Opening* opening = state_.clients.find_opening(client, id);
    if (opening == nullptr || noun(opening->object->kind) != noun(kind) || opening->object->is_part)
      throw InvalidArgument(support::format("the message names no {} that can be used so", noun(kind)));
    return opening->object;
  };
  Object& queue = *opened_as(attach.queue, Kind::queue);
  QueueSegment segment{opened_as(attach.host, Kind::buffer)};
  if (attach.gpu != 0) {
    segment.gpu = opened_as(attach.gpu, Kind::buffer);
    segment.filled = opened_as(attach.filled, Kind::counter);
  }
  return state_.queues.attach(queue, segment);
}

void Registry::take_role(ClientId client, const proto::TakeRole& role) {
  if (Opening* opening = state_.clients.find_opening(client, role.opening))
    state_.queues.note_role(*opening, role.consumes);
}

std::optional<Response> Registry::open(const Requester& from, const proto::OpenByName& open) {
  Object* object = find_by_name(state_, open.name);
  if (!can_open_as(open.kind, object) || state_.channels.is_over_for(from.client, *object))
    return std::nullopt;
  check_can_open(from, open.kind);
  Response response = add_opening(from, *object, {.recorder = open.recorder});
  ChannelParts* parts = object->parts.get();
  if (parts != nullptr && open.wait && !parts->shape.latest && !parts->had_producer) {
    std::get<proto::ChannelDetails>(opened_in(response).details).is_early = true;
    ++parts->early_openers;
  }
  return response;
}

std::optional<Response> Registry::open(const Requester& from, const proto::OpenById& open) {
  Object* object = state_.objects.find_in_table(open.table, open.object);
  if (!can_open_as(open.kind, object)) return std::nullopt;
  check_can_open(from, open.kind);
  Response response = add_opening(from, *object, {.recorder = open.recorder, .token = open.token});
  if (state_.tokens.redeem(open.token, *object)) {
    object->openings.back()->used_token = true;
    response.used_token = open.token;
  }
  return response;
}

Response Registry::join_as_producer(const Requester& from, const proto::JoinAsProducer& join) {
  check_can_join(join.kind);
  Object& channel = state_.channels.find_to_join(join.channel, join.has_cursors);
  const ChannelParts& parts = *channel.parts;
  if (parts.had_producer) {
    throw AlreadyExists("a channel has one producer in its life, and this has had it; create another");
  }
  check_can_open(from, join.kind);
  Response response = add_opening(from, *parts.ready, {.recorder = join.recorder});
  state_.channels.add_producer(channel, *parts.ready->openings.back());
  response.reply.answer = proto::JoinedAsProducer{std::move(opened_in(response)), parts.early_openers};
  return response;
}

Response Registry::join_as_consumer(const Requester& from, const proto::JoinAsConsumer& join,
                                    ResourcesPtr resources) {
  const proto::Create& create = join.done;
  if (auto existing = create_existing(from, create)) return std::move(*existing);
  check_can_open(from, create.kind);
  check_can_join(create.kind);
  Object& channel = state_.channels.find_to_join(join.channel, join.has_cursors);
  const std::uint32_t index = state_.channels.free_consumer_index(channel);
  const std::uint64_t others = state_.channels.live_consumers(channel);
  Object& done = state_.objects.add(create.kind, create.name, std::move(resources));
  state_.channels.attach_done_event(channel, index, done);
  Response response =
      add_opening(from, done, {.recorder = create.recorder, .created = true, .keep = create.keep});
  state_.channels.add_consumer(channel, *done.openings.back());
  response.reply.answer = proto::JoinedAsConsumer{std::move(opened_in(response)), index, others};
  return response;
}

void Registry::check_can_open(const Requester& from, Kind kind) {
  if (state_.clients.find_opening(from.client, from.request) != nullptr)
    throw InvalidArgument("the request's id is in use");
  if (noun(kind) == "event") state_.table.require_holder_entry();
}

Response Registry::add_opening(const Requester& from, Object& object, OpeningOptions options) {
  state_.objects.mark_changed(object);
  // Such a client would go on using the handle after the others had stopped.
  const bool is_too_old =
      object.kind == Kind::ipc && from.version < 2 && !state_.objects.state_of(object).give_out_handle();
  proto::Opened opened{
      {object.id(), object.name, object.kind, object.resources ? object.resources->gpu : ""}};
  std::uint32_t holder = 0;
  if (object.is_event()) {
    holder =
        state_.table.take_holder_entry(from.client, state_.clients.at(from.client).client_entry, object.ref);
    if (options.recorder) state_.objects.state_of(object).join(state_.table.table().holder(holder));
    opened.details = proto::EventDetails{object.ref.slot, holder, object.ref.base, object.has_timing()};
  } else if (const ChannelParts* parts = object.parts.get()) {
    opened.details =
        proto::ChannelDetails{object.resources->bytes, parts->shape, parts->ready->id(), parts->buffer->id()};
  } else if (const QueueParts* queue = object.queue.get()) {
    opened.details = proto::QueueDetails{queue->items->id(), queue->room->id(), object.keep || options.keep};
  } else {
    opened.details = proto::BufferDetails{object.resources->bytes};
  }
  Opening& opening = state_.clients.add_opening({&object, from.client, from.request, holder});
  opening.created = options.created;
  opening.set_keep = options.keep && !object.keep;
  if (opening.set_keep) state_.objects.set_keep(object, true);
  state_.queues.note_opened(opening, options.token);
  return {{.id = from.request, .answer = std::move(opened), .needs = is_too_old ? 2U : 0U}, object.memory()};
}

void Registry::close(ClientId client, std::uint64_t opening, bool linger) {
  Opening* found = state_.clients.find_opening(client, opening);
  if (found == nullptr) return;
  if (linger) return state_.objects.give_up_name(*found);
  release(*found, Leaving::closed);
  state_.clients.at(client).openings.erase(opening);
}

void Registry::cancel(ClientId client, std::uint64_t opening, std::uint64_t token, Clock::time_point now) {
  Opening* found = state_.clients.find_opening(client, opening);
  if (found == nullptr) return;
  if (found->set_keep && !found->object->queue) state_.objects.set_keep(*found->object, false);
  if (found->used_token) state_.tokens.put_back(token, *found->object, now);
  release(*found, Leaving::cancelled);
  state_.clients.at(client).openings.erase(opening);
}

void Registry::remove_client(ClientId client) {
  if (!state_.clients.contains(client)) return;
  // One death ends all its openings, so the ones that closed go first and cannot decide how an event ended.
  // Queues go before those, as they do in a close.
  std::vector<Opening*> openings;
  for (auto& [id, opening] : state_.clients.at(client).openings) openings.push_back(&opening);
  const auto rest = std::partition(openings.begin(), openings.end(),
                                   [](const Opening* opening) { return opening->object->queue != nullptr; });
  std::partition(rest, openings.end(),
                 [&](const Opening* opening) { return state_.clients.is_closing(*opening); });
  for (Opening* opening : openings) release(*opening, Leaving::gone);
  state_.clients.remove(client);
}

// Clients that outlived their daemon for a while may have given events up, and closed channels unheard.
void Registry::remove_all_clients(Clock::time_point now) {
  std::vector<std::pair<ClientId, std::uint64_t>> of_channels;
  for (const auto& [id, object] : state_.objects.all()) {
    if (object.is_event() && state_.objects.state_of(object).health() == proto::Health::orphaned)
      state_.objects.update_health(object);
    for (const Opening* opening : object.openings) {
      if (object.parts) of_channels.emplace_back(opening->client, opening->id);
    }
  }
  for (const auto& [client, opening] : of_channels) close(client, opening, false);
  while (!state_.clients.all().empty()) remove_client(state_.clients.all().begin()->first);
  state_.tokens.expire(Clock::time_point::max());  // or a queue would wait for their holders
  tick(now);                                       // which drops drained segments, whose loss costs nothing

  const auto is_lost = [](const Object* part) { return part->resources && part->resources->is_lost; };
  std::vector<std::uint64_t> incomplete;
  for (const auto& [id, object] : state_.objects.all()) {
    if ((object.parts && is_lost(object.parts->buffer)) ||
        (object.queue && std::ranges::any_of(object.queue->all(), is_lost)))
      incomplete.push_back(id);
  }
  for (const std::uint64_t id : incomplete) state_.objects.remove_name_as_lost(state_.objects.all().at(id));
}

void Registry::release(Opening& opening, Leaving how) {
  Object& object = *opening.object;
  state_.objects.give_up_name(opening);
  object.openings.erase(std::find(object.openings.begin(), object.openings.end(), &opening));
  state_.unrecorded.note_departure(opening, how);
  ChannelRoles::forget_description(opening);
  state_.queues.note_leaving(opening, how);
  if (object.is_event()) leave_event(opening, how);
  state_.channels.leave(opening, how);
  if (object.openings.empty())
    state_.queues.keep_only_if_needed(object);  // now, since a step may be about to end
  state_.objects.free_if_unused(object);
}

void Registry::leave_event(const Opening& opening, Leaving how) {
  Object& object = *opening.object;
  const proto::EventState event = state_.objects.state_of(object);
  const proto::ProcessInfo& who = state_.clients.who(opening.client);
  if (event.break_if_unfinished(state_.table.table(), opening.holder, who)) {
    state_.quarantine.add(object, who, "left with a record unfinished");
    state_.quarantine.add_late_writer(object, opening.client);
  } else if (event.broken() && !object.quarantined) {
    state_.quarantine.add(object, who, "left it so");  // whoever broke it died before saying so
  } else if (state_.objects.holder_of(opening).recorder != 0) {
    if (how != Leaving::cancelled && !state_.queues.remembers_loss(object)) {
      object.ending = state_.clients.ending_of(opening, how);
      event.blame(who);
    }
    state_.objects.update_health(object);
  }
  state_.table.free_holder_entry(opening.holder);
}

std::uint64_t Registry::share(ClientId client, std::uint64_t opening, Clock::time_point now) {
  const Opening* found = state_.clients.find_opening(client, opening);
  if (found == nullptr) throw Closed("it is closed");
  const std::uint64_t token = state_.tokens.issue(*found->object, now);
  state_.queues.note_shared(*found, token, now);
  return token;
}

void Registry::revoke(const proto::Revoke& revoke) {
  Object* object = state_.objects.find_in_table(revoke.table, revoke.object);
  if (object == nullptr) return;
  state_.queues.note_revoked(*object, revoke.token,
                             revoke.died ? proto::Health::lost : proto::Health::closed);
  state_.tokens.redeem(revoke.token, *object);
}

void Registry::remove(std::string_view name) {
  Object* object = find_by_name(state_, name);
  if (state_.objects.lost_names().forget(name)) return;
  if (object == nullptr) throw NotFound("nothing has that name");
  state_.objects.remove_name(*object);
}

void Registry::tick(Clock::time_point now) {
  state_.tokens.expire(now);
  state_.unrecorded.tick();
  state_.queues.tick(now);
  state_.quarantine.tick(now);
}

SharedFd Registry::memory_of(std::uint64_t id) {
  const Object* object = state_.objects.find(id);
  return object != nullptr ? object->memory() : nullptr;
}

}  // namespace cuev::daemon
