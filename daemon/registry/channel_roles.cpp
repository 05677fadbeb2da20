#include "daemon/registry/channel_roles.hpp"

#include <algorithm>
#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {
namespace {

bool is_open_in(ClientId client, const Object& object) {
  return std::ranges::find(object.openings, client, &Opening::client) != object.openings.end();
}

}  // namespace

using proto::Health;
using proto::Kind;

Object& ChannelRoles::find_part(std::uint64_t table, std::uint64_t id, Kind kind) {
  Object* object = objects_.find_in_table(table, id);
  if (object == nullptr || noun(object->kind) != noun(kind)) {
    throw NotFound(support::format("the {} has gone, or is another daemon's", noun(kind)));
  }
  objects_.mark_changed(*object);
  return *object;
}

void ChannelRoles::check_parts(const ChannelParts& parts) const {
  if (parts.ready->users > 0 || !parts.ready->named)
    throw InvalidArgument("the event is already part of a channel");
  if (parts.buffer->resources->bytes < parts.shape.buffer_bytes()) {
    throw InvalidArgument(support::format(
        "its slots, each a whole number of pages, need {} bytes, and the buffer has {}; ask for less",
        parts.shape.buffer_bytes(), parts.buffer->resources->bytes));
  }
  check_can_back_a_channel(*parts.buffer);
}

// News of a close or a death may still be on its way, so this looks at the table and the kernel too.
void ChannelRoles::check_can_back_a_channel(const Object& buffer) const {
  const BufferUse* use = use_of(buffer);
  if (use == nullptr) return;
  bool may_be_written = use->may_be_written;
  bool busy = false;
  for (const Opening* role : use->roles) {
    const proto::HolderEntry& holder = objects_.holder_of(*role);
    const bool left = clients_.has_left(*role);
    may_be_written =
        may_be_written || (role->produces && left && (holder.leaving == 0 || holder.left_writing != 0));
    busy = busy || !left || holder.last_ticket > objects_.state_of(*role->object).observe().completed;
  }
  const Object* last = objects_.find(use->channel);
  busy = busy || (last != nullptr && (last->keep || (!has_given_up_name(*last) && !is_replaceable(*last))));
  if (may_be_written) {
    throw InvalidArgument(
        "the buffer's last producer died, or closed while it was writing a slot, and may still write to it; "
        "use a new one");
  }
  if (busy) throw AlreadyExists("the buffer still backs a channel; close that one's producer and consumers");
}

void ChannelRoles::attach_parts(Object& channel, ChannelParts parts) {
  channel.parts = std::make_unique<ChannelParts>(std::move(parts));
  objects_.make_part_of(channel, *channel.parts->ready, "ready");
  Object& buffer = *channel.parts->buffer;
  ++buffer.users;
  buffer_uses_[&buffer].channel = channel.id();
}

Object& ChannelRoles::find_to_join(proto::ChannelId id, bool has_cursors) {
  Object& channel = find_channel(id);
  if (has_cursors != channel.parts->has_cursors)
    throw InvalidArgument("another release of cuev created it; give every process of a job the same one");
  if (buffer_uses_.at(channel.parts->buffer).channel == channel.id()) return channel;
  throw Closed("it has ended, and its buffer now backs another channel; open that one");
}

std::uint32_t ChannelRoles::free_consumer_index(const Object& channel) const {
  const auto has_role = [&](const Opening* opening) { return role_buffers_.contains(opening); };
  for (std::uint32_t index = 0; index < proto::kMaxConsumers; ++index) {
    const Object* done = channel.parts->done.at(index);
    if (done == nullptr || std::ranges::none_of(done->openings, has_role)) return index;
  }
  throw LimitExceeded(
      support::format("it already has its limit of {} consumers; close one", proto::kMaxConsumers));
}

std::uint64_t ChannelRoles::live_consumers(const Object& channel) const {
  const auto is_present = [&](const Opening* opening) {
    return role_buffers_.contains(opening) && !clients_.has_left(*opening);
  };
  std::uint64_t live = 0;
  for (std::uint32_t index = 0; index < proto::kMaxConsumers; ++index) {
    const Object* done = channel.parts->done.at(index);
    if (done != nullptr && !objects_.state_of(*done).broken() &&
        std::ranges::any_of(done->openings, is_present))
      live |= proto::bit_of(index);
  }
  return live;
}

void ChannelRoles::attach_done_event(Object& channel, std::uint32_t index, Object& done) {
  objects_.make_part_of(channel, done, support::format("done{}", index));
  objects_.drop_user(std::exchange(channel.parts->done.at(index), &done));
}

void ChannelRoles::add_role(const Opening& opening, Object& buffer) {
  link_role(opening, buffer);
  ++buffer.users;
  objects_.mark_changed(buffer);
}

void ChannelRoles::add_consumer(Object& channel, const Opening& of_done) {
  add_role(of_done, *channel.parts->buffer);
  for (Opening* opening : channel.openings)
    opening->consumes = opening->consumes || opening->client == of_done.client;
}

void ChannelRoles::add_producer(Object& channel, Opening& of_ready) {
  ChannelParts& parts = *channel.parts;
  add_role(of_ready, *parts.buffer);
  of_ready.produces = parts.had_producer = true;
  parts.saw_end.clear();  // they were told that no producer was left to come
}

void ChannelRoles::leave(const Opening& opening, Leaving how) {
  const auto role = role_buffers_.extract(&opening);
  if (!role) return;
  BufferUse& use = buffer_uses_.at(role.mapped());
  std::erase(use.roles, &opening);
  if (opening.produces) {
    const proto::HolderEntry& holder = objects_.holder_of(opening);
    const bool died = how == Leaving::gone && holder.leaving == 0;
    use.may_be_written =
        use.may_be_written || died || holder.left_writing != 0 || objects_.state_of(*opening.object).broken();
    if (Object* channel = objects_.find(use.channel); how == Leaving::cancelled && channel != nullptr) {
      channel->parts->had_producer = false;
      objects_.mark_changed(*channel);
    }
  }
  objects_.drop_user(role.mapped());
}

void ChannelRoles::describe(Object& channel, ClientId client, const RoleDescription& description) {
  if (!is_open_in(client, channel)) return;
  channel.parts->descriptions[client] = {description.role.substr(0, proto::kLongestDescription),
                                         description.awaited.substr(0, proto::kLongestDescription)};
}

void ChannelRoles::forget_description(const Opening& ended) {
  const Object& object = *ended.object;
  if (object.parts && !is_open_in(ended.client, object)) object.parts->descriptions.erase(ended.client);
}

void ChannelRoles::note_end_seen(Object& channel, ClientId client) const {
  auto& told = channel.parts->saw_end;
  std::erase_if(told, [&](ClientId earlier) { return !clients_.contains(earlier); });
  told.insert(client);
}

bool ChannelRoles::is_over_for(ClientId client, const Object& object) const {
  if (!object.parts || !object.parts->saw_end.contains(client)) return false;
  return objects_.state_of(*object.parts->ready).health() != Health::open;
}

bool ChannelRoles::has_given_up_name(const Object& object) const {
  if (!has_lost_its_producer(object)) return false;
  return !object.parts->shape.latest && object.parts->done.front() != nullptr;
}

bool ChannelRoles::is_replaceable(const Object& object) const {
  if (object.parts && !object.parts->had_producer)
    return objects_.state_of(*object.parts->ready).health() != Health::open;
  return has_lost_its_producer(object) && object.parts->shape.latest;
}

bool ChannelRoles::has_lost_its_producer(const Object& object) const {
  if (!object.parts || !object.parts->had_producer) return false;
  if (objects_.state_of(*object.parts->ready).broken()) return true;
  return std::ranges::none_of(object.parts->ready->openings, [&](const Opening* opening) {
    return opening->produces && !clients_.has_left(*opening);
  });
}

const ChannelRoles::BufferUse* ChannelRoles::use_of(const Object& buffer) const {
  const auto found = buffer_uses_.find(&buffer);
  return found != buffer_uses_.end() ? &found->second : nullptr;
}

const Object* ChannelRoles::buffer_of(const Opening& opening) const {
  const auto found = role_buffers_.find(&opening);
  return found != role_buffers_.end() ? found->second : nullptr;
}

void ChannelRoles::link_role(const Opening& opening, Object& buffer) {
  role_buffers_.emplace(&opening, &buffer);
  buffer_uses_[&buffer].roles.push_back(&opening);
}

void ChannelRoles::restore_use(const Object& buffer, std::uint64_t channel, bool may_be_written) {
  BufferUse& use = buffer_uses_[&buffer];
  use.channel = channel;
  use.may_be_written = may_be_written;
}

}  // namespace cuev::daemon
