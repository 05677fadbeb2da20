#pragma once

#include <cuev/device.hpp>
#include <cuev/token.hpp>

#include "client/connection/connect.hpp"
#include "client/connection/session.hpp"

namespace cuev::detail {

// A session, and the endpoint by which a forked child or a later call can get another.
struct Connection {
  std::shared_ptr<const Endpoint> endpoint;
  std::shared_ptr<Session> session;
};

// The daemon's answer to a create or an open.
struct OpenResult {
  Connection connection;
  Response<proto::Opened> response;

  template <class Details>
  [[nodiscard]] const Details& details() const {
    if (const auto* found = std::get_if<Details>(&response.details)) return *found;
    throw InvalidArgument("the daemon answered with another kind of object than was asked for");
  }
};

// Makes an open request name the object behind `token`.
void refer_to(const Token& token, proto::OpenById& request);

// Throws the error being handled again, with the same type, as "<context>: <message>".
[[noreturn]] void rethrow_with(const std::string& context);

// One opening of a daemon's event, buffer or channel by this process.
class OpenObject {
 public:
  explicit OpenObject(const OpenResult& opened);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] std::uint64_t table_id() const { return session().table_id(); }
  [[nodiscard]] std::uint64_t object() const { return info_.id; }
  [[nodiscard]] const std::string& name() const { return info_.name; }
  [[nodiscard]] const std::string& gpu() const { return info_.gpu; }  // empty for none
  [[nodiscard]] std::optional<Device> device() const;
  [[nodiscard]] Token share() const;

  [[nodiscard]] bool closed() const { return closed_; }

  // Returns whether it was open. In a forked child this is all there is to closing an inherited opening.
  bool mark_closed() { return !closed_.exchange(true); }

  // Opens the same object for this process, which has inherited the opening through a fork.
  [[nodiscard]] OpenResult reopen(Timeout timeout) const;

  [[nodiscard]] const Connection& connection() const { return connection_; }
  [[nodiscard]] Session& session() const { return *connection_.session; }

  // Such as `event "ready"`.
  [[nodiscard]] std::string describe() const;
  void require_open() const {
    if (closed()) throw_closed();
  }
  [[noreturn]] void throw_closed() const;

 protected:
  [[nodiscard]] proto::Kind kind() const { return info_.kind; }

 private:
  Connection connection_;
  std::uint64_t id_;
  proto::ObjectInfo info_;
  std::atomic<bool> closed_{false};
};

}  // namespace cuev::detail
