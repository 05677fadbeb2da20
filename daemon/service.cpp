#include "daemon/service.hpp"

#include <boost/asio/post.hpp>
#include <cuev/errors.hpp>

#include "proto/liveness.hpp"
#include "support/text.hpp"

namespace cuev::daemon {

using proto::Kind;
using proto::Op;
using proto::Request;
using support::concat;

Service::Service(boost::asio::io_context& io, TableOwner& table, Send send)
    : io_(io),
      send_(std::move(send)),
      registry_(
          table,
          {.process = [&table](ClientId client) { return proto::process_is_alive(table.fd(), client); },
           .family = [&table](ClientId client) { return proto::family_is_alive(table.fd(), client); }}) {}

template <class Action>
void Service::reporting_errors(ClientId client, std::uint64_t id, Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    send_(client, {proto::failure(id, error)});
  }
}

void Service::handle(ClientId client, const Request& request) {
  reporting_errors(client, request.id, [&] { dispatch(client, request); });
}

void Service::dispatch(ClientId client, const Request& request) {
  switch (request.op) {
    case Op::create:
      return create(client, request);
    case Op::open:
      return open(client, request);
    case Op::close:
      take_unanswered(client, request.hold);
      if (request.cancel) return registry_.cancel(client, request, Clock::now());
      return registry_.close(client, request.hold, request.linger);
    case Op::share:
      return send_(client,
                   {{.id = request.id, .token = registry_.share(client, request.hold, Clock::now())}});
    case Op::remove:
      registry_.remove(request.name.value_or(""));
      return send_(client, {{.id = request.id}});
    default:
      throw InvalidArgument("cuevd " CUEV_VERSION " does not know this request; upgrade it, and restart it");
  }
}

void Service::create(ClientId client, const Request& request) {
  if (request.kind == Kind::unknown) throw InvalidArgument("cuevd " CUEV_VERSION " does not know that kind");
  if (request.kind == Kind::buffer && request.bytes == 0)
    throw InvalidArgument("a buffer needs at least 1 byte");
  if (auto existing = registry_.create_existing(client, request)) return send_(client, std::move(*existing));

  if (request.kind == Kind::counter) return finish_create(client, request, nullptr);
  if (request.kind == Kind::channel) {
    request.shape.check();
    return finish_create(client, request, allocate_host_buffer(request.shape.control_bytes()));
  }
  if (request.kind == Kind::ipc || !request.gpu.empty()) return create_on_gpu(client, request);
  finish_create(client, request, allocate_host_buffer(request.bytes));
}

// The name is not reserved meanwhile: whoever finishes first gets it, and the loser's backing is dropped.
void Service::create_on_gpu(ClientId client, const Request& request) {
  if (request.gpu.empty() || !support::is_plain_text(request.gpu)) throw InvalidArgument("that is not a GPU");
  if (workers_.size() >= kMaxGpus && !workers_.contains(request.gpu)) {
    throw LimitExceeded(concat("the daemon has been asked for ", kMaxGpus, " different GPUs; restart it"));
  }
  GpuWorker& worker = workers_.try_emplace(request.gpu, request.gpu, kContextLinger).first->second;
  put_off(client, request);
  worker.make(request, [this, client, id = request.id](BackingPtr backing, proto::Reply failure) {
    boost::asio::post(io_, [this, client, id, backing = std::move(backing), failure = std::move(failure)] {
      const auto wanted = take_unanswered(client, id);
      if (!wanted) return;
      if (!backing) return send_(client, {failure});
      reporting_errors(client, id, [&] { finish_create(client, *wanted, backing); });
    });
  });
}

void Service::finish_create(ClientId client, const Request& request, BackingPtr backing) {
  if (request.kind == Kind::buffer) backing = closed_in_background(std::move(backing));
  send_(client, registry_.create(client, request, std::move(backing)));
  if (request.name) answer_opens_of(*request.name);
}

// The last close of a descriptor frees its pages, which takes hundreds of milliseconds for a large buffer.
BackingPtr Service::closed_in_background(BackingPtr buffer) {
  const Backing* contents = buffer.get();
  return {contents, [this, buffer = std::move(buffer)](const Backing* /*contents*/) mutable {
            boost::asio::post(buffer_closer_, [last = std::move(buffer)] {});
          }};
}

void Service::open(ClientId client, const Request& request) {
  if (auto answer = registry_.open(client, request)) return send_(client, std::move(*answer));
  if (request.wait && request.name) return put_off(client, request);
  throw NotFound(request.name ? "nothing has that name"
                              : "it has gone: every holder closed it, or its daemon stopped");
}

void Service::answer_opens_of(const std::string& name) {
  std::vector<std::pair<ClientId, std::uint64_t>> waiting;
  for (const auto& [client, requests] : unanswered_) {
    for (const auto& [id, request] : requests) {
      if (request.op == Op::open && request.name == name) waiting.emplace_back(client, id);
    }
  }
  for (const auto& [client, id] : waiting) {
    if (const auto request = take_unanswered(client, id)) handle(client, *request);
  }
}

void Service::put_off(ClientId client, const Request& request) {
  auto& requests = unanswered_[client];
  if (requests.size() >= kMaxUnanswered) {
    throw LimitExceeded(concat("this process already has ", kMaxUnanswered, " requests waiting"));
  }
  requests.insert_or_assign(request.id, request);
}

std::optional<Request> Service::take_unanswered(ClientId client, std::uint64_t id) {
  const auto requests = unanswered_.find(client);
  if (requests == unanswered_.end()) return std::nullopt;
  auto node = requests->second.extract(id);
  if (requests->second.empty()) unanswered_.erase(requests);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

void Service::remove_client(ClientId client) {
  hang_up(client);
  registry_.remove_client(client);
}

bool Service::stop_workers(std::chrono::nanoseconds patience) {
  const support::Deadline deadline(patience);
  bool all_stopped = true;
  for (auto& [gpu, worker] : workers_) all_stopped = worker.stop(deadline.left()) && all_stopped;
  return all_stopped;
}

}  // namespace cuev::daemon
