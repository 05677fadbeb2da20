#pragma once

#include <cerrno>
#include <cuev/errors.hpp>
#include <system_error>
#include <utility>

#include "support/format.hpp"

namespace cuev::support {

// Throws the error that fits `errno`, as "cannot <action>: <reason>".
template <class... Values>
[[noreturn]] void throw_errno(fmt::format_string<Values...> action, Values&&... values) {
  const int code = errno;
  const std::string message =
      support::format("cannot {}: {}", support::format(action, std::forward<Values>(values)...),
                      std::generic_category().message(code));
  if (code == EMFILE) throw LimitExceeded(message + "; close some objects, or raise `ulimit -n`");
  if (code == ENFILE) throw LimitExceeded(message + "; end some processes, or raise fs.file-max");
  if (code == ENOMEM || code == ENOSPC) throw LimitExceeded(message + "; free some, or ask for less");
  throw Error(message);
}

}  // namespace cuev::support
