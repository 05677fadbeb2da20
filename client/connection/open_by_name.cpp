#include "client/connection/open_by_name.hpp"

#include <utility>

#include "client/base/warnings.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::detail {
namespace {

// The caller's time is up by then, so a daemon that is slow to suggest names is not waited for.
constexpr std::chrono::milliseconds kSuggestionTimeout{250};

std::string hints_in(const NotFound& error) {
  const auto* explained = dynamic_cast<const proto::NameNotFound*>(&error);
  return explained != nullptr ? explained->hints().text() : "";
}

std::optional<Response<proto::Opened>> wait_for_name(Session& session, proto::OpenByName request,
                                                     support::Deadline deadline) {
  request.wait = true;
  return session.try_call(request, deadline, [&, warned = false](std::chrono::nanoseconds waited) mutable {
    if (!is_overdue(waited) || std::exchange(warned, true)) return;
    warn_of_long_wait(
        support::format("{} {} to be created", noun(request.kind), support::quote(request.name)));
  });
}

}  // namespace

// It asks without waiting first, which tells a missing name from a daemon that does not answer.
Response<proto::Opened> await_name(Session& session, proto::OpenByName request, support::Deadline deadline,
                                   const Endpoint& endpoint) {
  request.suggest = deadline.passed();
  std::string hints;
  try {
    return session.call(request, endpoint.within(deadline.left()).timeout);
  } catch (const NotFound& error) {
    hints = hints_in(error);
  }
  if (!request.suggest) {
    if (auto response = wait_for_name(session, request, deadline)) return std::move(*response);
    request.suggest = true;
    try {
      if (auto response = session.try_call(request, support::Deadline(kSuggestionTimeout)))
        return std::move(*response);
    } catch (const NotFound& error) {
      hints = hints_in(error);
    }
  }
  throw NotFound(support::format(
      "the name did not appear in time at {}; check that its creator is running, still holds it, and uses "
      "the same socket{}",
      support::quote(session.socket()), hints));
}

}  // namespace cuev::detail
