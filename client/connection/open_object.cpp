#include "client/connection/open_object.hpp"

#include <charconv>

#include "client/connection/session_list.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

constexpr std::string_view kTokenPrefix = "cuev1";

bool take_field(std::string_view& text, std::uint64_t& value) {
  if (!text.starts_with(':')) return false;
  const auto [end, error] = std::from_chars(text.data() + 1, text.data() + text.size(), value);
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return error == std::errc{};
}

}  // namespace

void refer_to(const Token& token, proto::OpenById& request) {
  std::string_view text = token.text();
  if (text.starts_with(kTokenPrefix)) {
    text.remove_prefix(kTokenPrefix.size());
    if (take_field(text, request.table) && take_field(text, request.object) &&
        take_field(text, request.token) && text.empty()) {
      return;
    }
  }
  throw InvalidArgument(
      support::format("{} is not a token; pass the text from share()", support::quote(token.text())));
}

void rethrow_with(const std::string& context) {
  try {
    throw;
  } catch (const PeerLost&) {
    throw;  // it says all there is to say, and must keep what it is about
  } catch (Error& error) {
    // Only the message is replaced, so the error keeps its type and its members, whatever they are.
    static_cast<std::runtime_error&>(error) =
        std::runtime_error(support::format("{}: {}", context, error.what()));
    throw;
  }
}

OpenObject::OpenObject(const OpenResult& opened)
    : connection_(opened.connection), id_(opened.response.id), info_(opened.response.object) {}

std::optional<Device> OpenObject::device() const {
  return info_.gpu.empty() ? std::nullopt : std::optional(Device::from_uuid(info_.gpu));
}

Token OpenObject::share() const {
  require_open();
  try {
    const std::uint64_t token = session().call(proto::Share{id()}, connection_.endpoint->timeout).token;
    return Token(support::format("{}:{}:{}:{}", kTokenPrefix, session().table_id(), object(), token));
  } catch (const Error&) {
    rethrow_with("cannot share " + describe());
  }
}

OpenResult OpenObject::reopen(Timeout timeout) const {
  require_open();
  const Endpoint bounded = connection_.endpoint->within(timeout);
  try {
    if (const auto fresh = SessionList::get().connect_if_running(bounded)) {
      const proto::OpenById request{.kind = info_.kind, .table = session().table_id(), .object = object()};
      return {{connection_.endpoint, fresh}, fresh->call(request, bounded.timeout)};
    }
  } catch (const Error& error) {
    const bool gone = dynamic_cast<const NotFound*>(&error) != nullptr ||
                      dynamic_cast<const DaemonLost*>(&error) != nullptr;
    if (!gone) rethrow_with("cannot reopen " + describe() + " after a fork");
  }
  throw Closed(support::format(
      "{} came through a fork, and was gone before this process first used it; keep it open in "
      "the parent until then, or pass a token from share()",
      describe()));
}

std::string OpenObject::describe() const {
  return support::format("{} {}", noun(info_.kind), support::quote(name()));
}

void OpenObject::throw_closed() const {
  throw Closed(support::format("{} is closed in this process; open it again", describe()));
}

}  // namespace cuev::detail
