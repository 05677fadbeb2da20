#include "daemon/registry/registry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cuev/errors.hpp>

#include "daemon/registry/name_lookup.hpp"

namespace cuev::daemon {
namespace {

using proto::Kind;

bool is_what_was_asked(const Object& object, const proto::Request& request) {
  if (object.kind != request.kind || object.kind == Kind::channel) return false;
  if (object.kind == Kind::counter) return true;
  return object.resources->gpu == request.gpu &&
         (object.kind == Kind::ipc || object.resources->bytes == request.bytes);
}

}  // namespace

std::optional<Response> Registry::create_existing(ClientId client, const proto::Request& request) {
  Object* object = request.name ? find_by_name(state_, *request.name) : nullptr;
  if (object == nullptr || (request.kind == Kind::channel && state_.channels.is_replaceable(*object)))
    return std::nullopt;
  if (!request.exist_ok || !is_what_was_asked(*object, request)) {
    throw AlreadyExists(
        fmt::format("the name is taken by {}{}", description_of(*object),
                    request.exist_ok                ? ", which is not what was asked for; choose another name"
                    : request.kind == Kind::channel ? "; open it, or choose another name"
                                                    : "; open it, set exist_ok, or choose another name"));
  }
  if (request.timing && !object->has_timing()) {
    throw AlreadyExists("the name is taken by an event without timing; choose another name");
  }
  check_can_open(client, request);
  return add_opening(client, request, *object);
}

Response Registry::create(ClientId client, const proto::Request& request, ResourcesPtr resources) {
  if (auto existing = create_existing(client, request)) return std::move(*existing);
  check_can_open(client, request);
  if (request.channel != 0) return join_as_consumer(client, request, std::move(resources));
  if (request.kind != Kind::channel)
    return add_opening(client, request, state_.objects.add(request.kind, request.name, std::move(resources)));

  ChannelParts parts{request.shape, &state_.channels.find_part(request.table, request.ready, Kind::counter),
                     &state_.channels.find_part(request.table, request.buffer, Kind::buffer),
                     request.has_cursors};
  state_.channels.check_parts(parts);
  // Only now, so that a create that fails leaves the name where it is.
  if (Object* predecessor = request.name ? find_by_name(state_, *request.name) : nullptr)
    state_.objects.remove_name(*predecessor);
  Object& channel = state_.objects.add(Kind::channel, request.name, std::move(resources));
  state_.channels.attach_parts(channel, std::move(parts));
  return add_opening(client, request, channel);
}

std::optional<Response> Registry::open(ClientId client, const proto::Request& request) {
  if (request.channel != 0) return join_as_producer(client, request);
  Object* object = request.name ? find_by_name(state_, *request.name)
                                : state_.objects.find_in_table(request.table, request.object);
  if (object == nullptr || (object->resources && object->resources->is_lost)) return std::nullopt;
  if (noun(object->kind) != noun(request.kind))
    throw InvalidArgument(fmt::format("it is {}; use open_{}", description_of(*object), noun(object->kind)));
  if (request.name && state_.channels.is_over_for(client, *object)) return std::nullopt;
  check_can_open(client, request);
  Response response = add_opening(client, request, *object);
  if (ChannelParts* parts = object->parts.get(); parts != nullptr && request.wait) {
    response.reply.is_early = !parts->shape.latest && !parts->had_producer;
    if (response.reply.is_early) ++parts->early_openers;
  }
  if (state_.tokens.redeem(request.token, *object)) {
    object->openings.back()->used_token = true;
    response.used_token = request.token;
  }
  return response;
}

Object& Registry::find_to_join(const proto::Request& request) {
  if (noun(request.kind) != "event") throw InvalidArgument("only an event can join a channel");
  return state_.channels.find_to_join(request.table, request.channel, request.has_cursors);
}

Response Registry::join_as_producer(ClientId client, const proto::Request& request) {
  Object& channel = find_to_join(request);
  const ChannelParts& parts = *channel.parts;
  if (parts.had_producer) {
    throw AlreadyExists("a channel has one producer in its life, and this has had it; create another");
  }
  check_can_open(client, request);
  Response response = add_opening(client, request, *parts.ready);
  state_.channels.add_producer(channel, *parts.ready->openings.back());
  response.reply.expected = parts.early_openers;
  return response;
}

Response Registry::join_as_consumer(ClientId client, const proto::Request& request, ResourcesPtr resources) {
  Object& channel = find_to_join(request);
  const std::uint32_t index = state_.channels.free_consumer_index(channel);
  const std::uint64_t others = state_.channels.live_consumers(channel);
  Object& done = state_.objects.add(request.kind, request.name, std::move(resources));
  state_.channels.attach_done_event(channel, index, done);
  Response response = add_opening(client, request, done);
  state_.channels.add_consumer(channel, *done.openings.back());
  response.reply.consumer = index;
  response.reply.others = others;
  return response;
}

void Registry::check_can_open(ClientId client, const proto::Request& request) {
  if (state_.clients.find_opening(client, request.id) != nullptr)
    throw InvalidArgument("the request's id is in use");
  if (noun(request.kind) == "event") state_.table.require_holder_entry();
}

Response Registry::add_opening(ClientId client, const proto::Request& request, Object& object) {
  Response response{{.id = request.id, .object = object.id(), .name = object.name, .kind = object.kind},
                    object.memory()};
  proto::Reply& reply = response.reply;
  state_.objects.mark_changed(object);
  // Such a client would go on using the handle after the others had stopped.
  if (object.kind == Kind::ipc && request.version < 2 && !state_.objects.state_of(object).give_out_handle())
    reply.needs = 2;
  if (object.resources) reply.gpu = object.resources->gpu;
  if (object.is_event()) {
    reply.slot = object.ref.slot;
    reply.base = object.ref.base;
    reply.holder = state_.table.take_holder_entry(client, state_.clients.at(client).client_entry, object.ref);
    reply.timing = object.has_timing();
    if (request.recorder) state_.objects.state_of(object).join(state_.table.table().holder(reply.holder));
  } else {
    reply.bytes = object.resources->bytes;
  }
  if (object.parts) {
    reply.shape = object.parts->shape;
    reply.ready = object.parts->ready->id();
    reply.buffer = object.parts->buffer->id();
  }
  Opening& opening = state_.clients.add_opening({&object, client, request.id, reply.holder});
  opening.created = request.op == proto::Op::create;
  opening.set_keep = opening.created && request.keep && !object.keep;
  if (opening.set_keep) state_.objects.set_keep(object, true);
  return response;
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
  if (found->set_keep) state_.objects.set_keep(*found->object, false);
  if (found->used_token) state_.tokens.put_back(token, *found->object, now);
  release(*found, Leaving::cancelled);
  state_.clients.at(client).openings.erase(opening);
}

void Registry::remove_client(ClientId client) {
  if (!state_.clients.contains(client)) return;
  // One death ends all its openings, so the ones that closed go first and cannot decide how an event ended.
  std::vector<Opening*> openings;
  for (auto& [id, opening] : state_.clients.at(client).openings) openings.push_back(&opening);
  std::partition(openings.begin(), openings.end(),
                 [&](const Opening* opening) { return state_.clients.is_closing(*opening); });
  for (Opening* opening : openings) release(*opening, Leaving::gone);
  state_.clients.remove(client);
}

void Registry::release(Opening& opening, Leaving how) {
  Object& object = *opening.object;
  state_.objects.give_up_name(opening);
  object.openings.erase(std::find(object.openings.begin(), object.openings.end(), &opening));
  state_.unrecorded.note_departure(opening, how);
  ChannelRoles::forget_description(opening);
  if (object.is_event()) leave_event(opening, how);
  state_.channels.leave(opening, how);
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
    if (how != Leaving::cancelled) {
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
  return state_.tokens.issue(*found->object, now);
}

void Registry::remove(std::string_view name) {
  Object* object = find_by_name(state_, name);
  if (object == nullptr) throw NotFound("nothing has that name");
  state_.objects.remove_name(*object);
}

void Registry::tick(Clock::time_point now) {
  state_.tokens.expire(now);
  state_.unrecorded.tick();
  state_.quarantine.tick(now);
}

SharedFd Registry::memory_of(std::uint64_t id) {
  const Object* object = state_.objects.find(id);
  return object != nullptr ? object->memory() : nullptr;
}

}  // namespace cuev::daemon
