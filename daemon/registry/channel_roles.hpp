#pragma once

#include "daemon/registry/client_store.hpp"
#include "daemon/registry/object_store.hpp"

namespace cuev::daemon {

// Which objects make up each channel, who produces and consumes, and when a buffer may back another channel.
// Messages never pass through here.
class ChannelRoles {
 public:
  // What channels have done with a buffer.
  struct BufferUse {
    std::uint64_t channel = 0;  // the newest
    std::vector<const Opening*> roles = {};
    bool may_be_written = false;  // by a producer that has left
  };

  ChannelRoles(ObjectStore& objects, const ClientStore& clients) : objects_(objects), clients_(clients) {}

  // Throws `NotFound` unless it is there, and has that kind's noun. The caller may change it.
  Object& find_part(std::uint64_t table, std::uint64_t id, proto::Kind kind);
  Object& find_channel(proto::ChannelId id) { return find_part(id.table, id.object, proto::Kind::channel); }

  // Creating a channel. `check_parts` throws unless the parts can make up a new one.
  void check_parts(const ChannelParts& parts) const;
  void attach_parts(Object& channel, ChannelParts parts);

  // Joining one. `find_to_join` throws if it has ended or is of another release, and `free_consumer_index` if
  // it is full.
  Object& find_to_join(proto::ChannelId id, bool has_cursors);
  [[nodiscard]] std::uint32_t free_consumer_index(const Object& channel) const;
  [[nodiscard]] std::uint64_t live_consumers(const Object& channel) const;  // a bit for each index
  void attach_done_event(Object& channel, std::uint32_t index, Object& done);
  void add_consumer(Object& channel, const Opening& of_done);
  void add_producer(Object& channel, Opening& of_ready);

  // Ends the opening's role, if it has one.
  void leave(const Opening& opening, Leaving how);

  // A description lasts until the client's last opening of the channel ends.
  static void describe(Object& channel, ClientId client, const RoleDescription& description);
  static void forget_description(const Opening& ended);

  // The client has been told that the channel has ended, so to it the name now means the next one.
  void note_end_seen(Object& channel, ClientId client) const;

  // These three are false for anything but a channel.
  [[nodiscard]] bool is_over_for(ClientId client, const Object& object) const;
  // Its name is free for another, although it is still open.
  [[nodiscard]] bool has_given_up_name(const Object& object) const;
  // Its name still opens the last message, or lets a producer come after all, until a new channel wants it.
  [[nodiscard]] bool is_replaceable(const Object& object) const;

  // Null if no channel has used it, and if the opening has no role.
  [[nodiscard]] const BufferUse* use_of(const Object& buffer) const;
  [[nodiscard]] const Object* buffer_of(const Opening& opening) const;
  void forget(const Object& buffer) { buffer_uses_.erase(&buffer); }

  // A successor calls these. They count no user, since the buffer's record already does.
  void link_role(const Opening& opening, Object& buffer);
  void restore_use(const Object& buffer, std::uint64_t channel, bool may_be_written);

 private:
  void check_can_back_a_channel(const Object& buffer) const;
  void add_role(const Opening& opening, Object& buffer);
  [[nodiscard]] bool has_lost_its_producer(const Object& object) const;

  ObjectStore& objects_;
  const ClientStore& clients_;
  std::unordered_map<const Object*, BufferUse> buffer_uses_;
  std::unordered_map<const Opening*, Object*> role_buffers_;  // of the openings that produce or consume
};

}  // namespace cuev::daemon
