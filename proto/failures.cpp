// The errors of proto/messages.hpp: how they cross the socket, and the checks that both sides make.
#include "proto/messages.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace cuev::proto {
namespace {

template <class Visit>
void each_error_type(Visit visit) {
  visit("timeout", std::type_identity<TimeoutError>{});
  visit("closed", std::type_identity<Closed>{});
  visit("not_found", std::type_identity<NotFound>{});
  visit("already_exists", std::type_identity<AlreadyExists>{});
  visit("limit_exceeded", std::type_identity<LimitExceeded>{});
  visit("invalid_argument", std::type_identity<InvalidArgument>{});
}

}  // namespace

Failure Failure::from(const std::exception& error) {
  Failure failure{.type = "error", .message = error.what()};
  each_error_type([&]<class Type>(const char* name, std::type_identity<Type>) {
    if (dynamic_cast<const Type*>(&error) != nullptr) failure.type = name;
  });
  if (const auto* cuda = dynamic_cast<const CudaError*>(&error)) {
    failure.type = "cuda";
    failure.cuda_code = cuda->code();
  }
  if (const auto* referral = dynamic_cast<const Referral*>(&error)) failure.maker = referral->maker();
  if (const auto* missing = dynamic_cast<const NameNotFound*>(&error)) failure.hints = missing->hints();
  return failure;
}

void Failure::rethrow() const {
  if (maker != Maker::unknown) throw Referral(message, maker);
  if (type == "not_found" && !hints.text().empty()) throw NameNotFound(message, hints);
  each_error_type([&]<class Type>(const char* name, std::type_identity<Type>) {
    if (type == name) throw Type(message);
  });
  if (type == "cuda") throw CudaError(message, cuda_code);
  throw Error(message);
}

std::string NameHints::text() const {
  if (saw_end) return "; this process has seen the last channel of that name end";
  if (was_lost) {
    return "; an object of that name was lost with its daemon, as happens between a job's steps to GPU "
           "memory, and "
           "to host memory that is not in /dev/shm; start `cuevd &` in the batch script to hold it";
  }
  std::string names;
  for (const std::string& name : similar_names) names += (names.empty() ? "" : " or ") + support::quote(name);
  return names.empty() ? names : support::format("; did you mean {}?", names);
}

void check_version(std::uint32_t needs, const char* sender, const char* reader) {
  if (needs <= kVersion) return;
  throw InvalidArgument(support::format(
      "the {} needs version {} of cuev's protocol, and the {} has {}; upgrade the {} and restart "
      "it, or give each release its own CUEV_SOCKET",
      sender, needs, reader, kVersion, reader));
}

void check_name(std::string_view name) {
  constexpr std::size_t longest = 200;
  if (!name.empty() && name.size() <= longest && support::is_plain_text(name)) return;
  throw InvalidArgument(
      support::format("{}{} is not a valid name; use 1 to {} bytes of UTF-8 with no control characters",
                      support::quote(name.substr(0, longest)), name.size() > longest ? "..." : "", longest));
}

}  // namespace cuev::proto
