#include "client/c/status.hpp"

#include <pthread.h>

#include <array>
#include <cstring>

#include "client/c/handles.hpp"
#include "support/format.hpp"
#include "support/is_a.hpp"

namespace cuev::detail::c {
namespace {

using support::is_a;

// A `thread_local` string would be gone before the exit handlers, which may still call cuev.
pthread_key_t last_error_key() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    ::pthread_key_create(&made, std::free);
    return made;
  }();
  return key;
}

}  // namespace

cuev_status report(const std::exception& error) noexcept {
  void* earlier = ::pthread_getspecific(last_error_key());
  ::pthread_setspecific(last_error_key(), ::strdup(error.what()));
  std::free(earlier);
  if (is_a<TimeoutError>(error)) return CUEV_TIMEOUT;
  if (is_a<InvalidArgument>(error)) return CUEV_INVALID_ARGUMENT;
  if (is_a<DaemonLost>(error)) return CUEV_DAEMON_LOST;
  if (is_a<NotFound>(error)) return CUEV_NOT_FOUND;
  if (is_a<AlreadyExists>(error)) return CUEV_ALREADY_EXISTS;
  if (is_a<PeerLost>(error)) return CUEV_PEER_LOST;
  if (is_a<EndOfStream>(error)) return CUEV_END_OF_STREAM;
  if (is_a<Closed>(error)) return CUEV_CLOSED;
  if (is_a<LimitExceeded>(error) || is_a<std::bad_alloc>(error)) return CUEV_LIMIT_EXCEEDED;
  if (is_a<NotComplete>(error)) return CUEV_NOT_COMPLETE;
  return is_a<CudaError>(error) ? CUEV_CUDA_ERROR : CUEV_ERROR;
}

void throw_null(const char* what) { throw InvalidArgument(support::format("{} is null", what)); }

void throw_bad_handle(const char* type, bool is_null) {
  throw InvalidArgument(is_null ? support::format("the {} is null; check the call that was to open it", type)
                                : support::format("the {0} has been closed, or is not a {0}", type));
}

}  // namespace cuev::detail::c

const char* cuev_last_error() {
  const void* message = ::pthread_getspecific(cuev::detail::c::last_error_key());
  return message != nullptr ? static_cast<const char*>(message) : "";
}

const char* cuev_status_name(cuev_status status) {
  static constexpr std::array names{
      "CUEV_OK",        "CUEV_ERROR",          "CUEV_INVALID_ARGUMENT", "CUEV_DAEMON_LOST",
      "CUEV_NOT_FOUND", "CUEV_ALREADY_EXISTS", "CUEV_TIMEOUT",          "CUEV_PEER_LOST",
      "CUEV_CLOSED",    "CUEV_LIMIT_EXCEEDED", "CUEV_END_OF_STREAM",    "CUEV_NOT_COMPLETE",
      "CUEV_CUDA_ERROR"};
  const auto index = static_cast<std::size_t>(status);
  return index < names.size() ? names[index] : "an unknown status";
}
