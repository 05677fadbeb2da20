// What the registry knows of channels: which objects make one up, who produces and consumes, and when its
// buffer may back another. Messages never pass through here.
#include <fmt/format.h>
#include <algorithm>
#include <cuev/errors.hpp>

#include "daemon/registry.hpp"

namespace cuev::daemon {

using proto::Kind;

Registry::Object& Registry::part(const proto::Request& request, std::uint64_t id, Kind kind) {
  Object* object = find_by_id(request.table, id);
  if (object == nullptr || noun(object->kind) != noun(kind)) {
    throw NotFound(fmt::format("the {} has gone, or is another daemon's", noun(kind)));
  }
  touch(*object);
  return *object;
}

// News of a close or a death may still be on its way, so this looks at the table and the kernel too.
void Registry::check_can_back_a_channel(const Object& buffer) const {
  if (!ring_uses_.contains(&buffer)) return;
  const RingUse& use = ring_uses_.at(&buffer);
  bool spoiled = use.spoiled;
  bool busy = false;
  for (const Hold* role : use.roles) {
    const proto::HolderEntry& holder = table_.table().holder(role->holder);
    const bool left = has_left(*role);
    spoiled = spoiled || (role->produces && left && (holder.leaving == 0 || holder.left_writing != 0));
    busy = busy || !left || holder.last_ticket > state_of(*role->object).observe().completed;
  }
  const auto last = objects_.find(use.channel);
  busy = busy || (last != objects_.end() &&
                  (last->second.keep || (!is_spent(last->second) && !gives_way(last->second))));
  if (spoiled) {
    throw InvalidArgument(
        "the buffer's last producer died, or closed while it was writing a slot, and may still write to it; "
        "use a new one");
  }
  if (busy) throw AlreadyExists("the buffer still backs a channel; close that one's producer and consumers");
}

std::unique_ptr<Registry::ChannelParts> Registry::find_parts(const proto::Request& request) {
  Object& ready = part(request, request.ready, Kind::counter);
  Object& buffer = part(request, request.buffer, Kind::buffer);
  if (ready.users > 0 || !ready.named) throw InvalidArgument("the event is already part of a channel");
  if (buffer.backing->bytes < request.shape.buffer_bytes()) {
    throw InvalidArgument(fmt::format(
        "its slots, each a whole number of pages, need {} bytes, and the buffer has {}; ask for less",
        request.shape.buffer_bytes(), buffer.backing->bytes));
  }
  check_can_back_a_channel(buffer);
  return std::make_unique<ChannelParts>(ChannelParts{request.shape, &ready, &buffer, request.has_cursors});
}

void Registry::adopt(const Object& channel, Object& event, std::string_view role) {
  drop_name(event);
  event.name = fmt::format("{}#{}", channel.name, role);  // for messages only
  ++event.users;
  table_.table().issue(event.ref.slot).in_channel = 1;
}

void Registry::adopt_parts(Object& channel) {
  adopt(channel, *channel.parts->ready, "ready");
  Object& buffer = *channel.parts->buffer;
  ++buffer.users;
  ring_uses_[&buffer].channel = channel.id();
}

void Registry::let_go_of_parts(const ChannelParts& parts) {
  for (Object* done : parts.done) let_go_of(done);
  let_go_of(parts.ready);
  let_go_of(parts.buffer);
}

Registry::Object& Registry::channel_to_join(const proto::Request& request) {
  if (noun(request.kind) != "event") throw InvalidArgument("only an event can join a channel");
  Object& channel = part(request, request.channel, Kind::channel);
  if (request.has_cursors != channel.parts->has_cursors)
    throw InvalidArgument("another release of cuev created it; give every process of a job the same one");
  if (ring_uses_.at(channel.parts->buffer).channel == channel.id()) return channel;
  throw Closed("it has ended, and its buffer now backs another channel; open that one");
}

Answer Registry::add_role(ClientId client, const proto::Request& request, Object& event, Object& buffer) {
  Answer answer = add_hold(client, request, event);
  role_buffers_.emplace(event.holds.back(), &buffer);
  ring_uses_.at(&buffer).roles.push_back(event.holds.back());
  ++buffer.users;
  touch(buffer);
  return answer;
}

Answer Registry::join_as_producer(ClientId client, const proto::Request& request) {
  ChannelParts& parts = *channel_to_join(request).parts;
  if (parts.had_producer) {
    throw AlreadyExists("a channel has one producer in its life, and this has had it; create another");
  }
  check_can_hold(client, request);
  Answer answer = add_role(client, request, *parts.ready, *parts.buffer);
  parts.ready->holds.back()->produces = parts.had_producer = true;
  answer.reply.expected = parts.early_openers;
  parts.saw_end.clear();  // they were told that no producer was left to come
  return answer;
}

Answer Registry::join_as_consumer(ClientId client, const proto::Request& request, BackingPtr backing) {
  Object& channel = channel_to_join(request);
  ChannelParts& parts = *channel.parts;
  const auto is_free = [&](const Object* done) { return done == nullptr || !has_role(*done); };
  auto* const consumer = std::find_if(parts.done.begin(), parts.done.end(), is_free);
  if (consumer == parts.done.end()) {
    throw LimitExceeded(
        fmt::format("it already has its limit of {} consumers; close one", proto::kMaxConsumers));
  }
  const auto index = static_cast<std::uint32_t>(consumer - parts.done.begin());
  const auto is_present = [&](const Hold* hold) { return role_buffers_.contains(hold) && !has_left(*hold); };
  std::uint64_t others = 0;
  for (std::uint32_t other = 0; other < proto::kMaxConsumers; ++other) {
    const Object* its = parts.done.at(other);
    if (its != nullptr && !state_of(*its).broken() && std::ranges::any_of(its->holds, is_present))
      others |= proto::bit_of(other);
  }
  Object& done = add_object(request, std::move(backing));
  adopt(channel, done, fmt::format("done{}", index));
  let_go_of(std::exchange(*consumer, &done));
  Answer answer = add_role(client, request, done, *parts.buffer);
  answer.reply.consumer = index;
  answer.reply.others = others;
  for (Hold* hold : channel.holds) hold->consumes = hold->consumes || hold->client == client;
  return answer;
}

bool Registry::has_role(const Object& event) const {
  return std::any_of(event.holds.begin(), event.holds.end(),
                     [&](const Hold* hold) { return role_buffers_.contains(hold); });
}

void Registry::leave_role(const Hold& hold, Leaving how) {
  Object* buffer = role_buffers_.extract(&hold).mapped();
  RingUse& use = ring_uses_.at(buffer);
  std::erase(use.roles, &hold);
  if (hold.produces) {
    const proto::HolderEntry& holder = table_.table().holder(hold.holder);
    const bool died = how == Leaving::gone && holder.leaving == 0;
    use.spoiled = use.spoiled || died || holder.left_writing != 0 || state_of(*hold.object).broken();
    const auto channel = objects_.find(use.channel);
    if (how == Leaving::cancelled && channel != objects_.end()) {
      channel->second.parts->had_producer = false;
      touch(channel->second);
    }
  }
  let_go_of(buffer);
}

void Registry::describe_end(ClientId client, const proto::Request& request) {
  const Object& channel = part(request, request.channel, Kind::channel);
  if (std::ranges::find(channel.holds, client, &Hold::client) == channel.holds.end()) return;
  channel.parts->descriptions[client] = {request.role.substr(0, proto::kLongestDescription),
                                         request.awaited.substr(0, proto::kLongestDescription)};
}

void Registry::forget_description(const Hold& hold) {
  const Object& channel = *hold.object;
  if (std::ranges::find(channel.holds, hold.client, &Hold::client) == channel.holds.end())
    channel.parts->descriptions.erase(hold.client);
}

void Registry::note_end_seen(ClientId client, const proto::Request& request) {
  auto& told = part(request, request.channel, Kind::channel).parts->saw_end;
  std::erase_if(told, [&](ClientId earlier) { return !clients_.contains(earlier); });
  told.insert(client);
}

bool Registry::is_over_for(ClientId client, const Object& object) const {
  if (!object.parts || !object.parts->saw_end.contains(client)) return false;
  return state_of(*object.parts->ready).health() != proto::Health::open;
}

// Its name is free for another, although it is still held.
bool Registry::is_spent(const Object& object) const {
  if (!has_lost_its_producer(object)) return false;
  return !object.parts->shape.latest && object.parts->done.front() != nullptr;
}

// Its name still opens the last message, or lets a producer come after all, until a successor wants it.
bool Registry::gives_way(const Object& object) const {
  if (object.parts && !object.parts->had_producer)
    return state_of(*object.parts->ready).health() != proto::Health::open;
  return has_lost_its_producer(object) && object.parts->shape.latest;
}

bool Registry::has_lost_its_producer(const Object& object) const {
  if (!object.parts || !object.parts->had_producer) return false;
  if (state_of(*object.parts->ready).broken()) return true;
  const auto& holds = object.parts->ready->holds;
  return std::none_of(holds.begin(), holds.end(),
                      [&](const Hold* hold) { return hold->produces && !has_left(*hold); });
}

}  // namespace cuev::daemon
