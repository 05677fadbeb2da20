#include "client/hold.hpp"

#include <fmt/format.h>
#include <charconv>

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

void refer_to(const Token& token, proto::Request& request) {
  std::string_view text = token.text();
  if (text.starts_with(kTokenPrefix)) {
    text.remove_prefix(kTokenPrefix.size());
    if (take_field(text, request.table) && take_field(text, request.object) &&
        take_field(text, request.token) && text.empty()) {
      return;
    }
  }
  throw InvalidArgument(
      fmt::format("{} is not a token; pass the text from share()", support::quote(token.text())));
}

void rethrow_with(const std::string& context) {
  try {
    throw;
  } catch (const PeerLost&) {
    throw;  // it says all there is to say, and must keep what it is about
  } catch (Error& error) {
    // Only the message is replaced, so the error keeps its type and its members, whatever they are.
    static_cast<std::runtime_error&>(error) =
        std::runtime_error(fmt::format("{}: {}", context, error.what()));
    throw;
  }
}

Hold::Hold(const Grant& grant)
    : endpoint_(grant.endpoint), session_(grant.session), granted_(grant.response.reply) {}

std::optional<Device> Hold::device() const {
  return granted_.gpu.empty() ? std::nullopt : std::optional(Device::from_uuid(granted_.gpu));
}

Token Hold::share() const {
  require_open();
  try {
    const auto response = session_->call({.op = proto::Op::share, .hold = id()}, endpoint_->timeout);
    return Token(fmt::format("{}:{}:{}:{}", kTokenPrefix, session_->table_id(), granted_.object,
                             response.reply.token));
  } catch (const Error&) {
    rethrow_with("cannot share " + describe());
  }
}

Grant Hold::reopen(Timeout timeout) const {
  require_open();
  const Endpoint bounded = endpoint_->within(timeout);
  try {
    if (const auto session = Process::get().existing_session(bounded)) {
      const proto::Request request{.op = proto::Op::open,
                                   .kind = granted_.kind,
                                   .table = session_->table_id(),
                                   .object = granted_.object};
      return {endpoint_, session, session->call(request, bounded.timeout)};
    }
  } catch (const Error& error) {
    const bool gone = dynamic_cast<const NotFound*>(&error) != nullptr ||
                      dynamic_cast<const DaemonLost*>(&error) != nullptr;
    if (!gone) rethrow_with("cannot reopen " + describe() + " after a fork");
  }
  throw Closed(
      fmt::format("{} came through a fork, and was gone before this process first used it; keep it open in "
                  "the parent until then, or pass a token from share()",
                  describe()));
}

std::string Hold::describe() const {
  return fmt::format("{} {}", noun(granted_.kind), support::quote(name()));
}

void Hold::throw_closed() const {
  throw Closed(fmt::format("{} is closed in this process; open it again", describe()));
}

}  // namespace cuev::detail
