#include "daemon/requests/pending_requests.hpp"

#include <cuev/errors.hpp>

#include "support/format.hpp"

namespace cuev::daemon {

const proto::Create* create_in(const proto::Request& request) {
  const auto* join = request.get_if<proto::JoinAsConsumer>();
  return join != nullptr ? &join->done : request.get_if<proto::Create>();
}

PendingRequests::Key PendingRequests::key_of(ClientId client, const proto::Request& request) {
  if (const auto* open = request.get_if<proto::OpenByName>())
    return {Awaited::name, open->name, client, request.id};
  if (const auto* create = create_in(request)) return {Awaited::gpu, create->gpu, client, request.id};
  return {Awaited::snapshot, "", client, request.id};
}

void PendingRequests::add(ClientId client, const proto::Request& request) {
  auto& requests = requests_[client];
  if (requests.size() >= kMaxPerClient) {
    throw LimitExceeded(
        support::format("this process already has {} requests waiting; let some end", kMaxPerClient));
  }
  if (!requests.emplace(request.id, Waiting{request, Clock::now()}).second)
    throw InvalidArgument("the request's id is in use");
  index_.insert(key_of(client, request));
}

std::optional<proto::Request> PendingRequests::take(ClientId client, std::uint64_t id) {
  const auto requests = requests_.find(client);
  if (requests == requests_.end()) return std::nullopt;
  auto node = requests->second.extract(id);
  if (requests->second.empty()) requests_.erase(requests);
  if (!node) return std::nullopt;
  index_.erase(key_of(client, node.mapped().request));
  return std::move(node.mapped().request);
}

PendingRequests::List PendingRequests::take_waiting_for(Awaited awaited,
                                                        const std::optional<std::string>& what) {
  List taken;
  for (auto next = index_.lower_bound({awaited, what.value_or(""), 0, 0});
       next != index_.end() && std::get<0>(*next) == awaited && (!what || std::get<1>(*next) == what);) {
    const ClientId client = std::get<2>(*next);
    const std::uint64_t id = std::get<3>(*next++);
    taken.emplace_back(client, *take(client, id));
  }
  return taken;
}

void PendingRequests::take_all_of(ClientId client) {
  auto node = requests_.extract(client);
  if (!node) return;
  for (const auto& [id, waiting] : node.mapped()) index_.erase(key_of(client, waiting.request));
}

std::vector<proto::Request> PendingRequests::of(ClientId client) const {
  std::vector<proto::Request> all;
  if (!requests_.contains(client)) return all;
  for (const auto& [id, waiting] : requests_.at(client)) all.push_back(waiting.request);
  return all;
}

void PendingRequests::add_to(proto::Snapshot& snapshot) const {
  const auto now = Clock::now();
  for (const auto& [client, requests] : requests_) {
    for (const auto& [id, waiting] : requests) {
      if (const auto* open = waiting.request.get_if<proto::OpenByName>())
        snapshot.pending_opens.push_back(
            {client, open->name, open->kind, support::milliseconds(now - waiting.since)});
    }
  }
}

}  // namespace cuev::daemon
