#include "daemon/requests/request_handler.hpp"

#include <cuev/errors.hpp>

#include "daemon/registry/event_breaks.hpp"
#include "daemon/registry/name_lookup.hpp"
#include "daemon/registry/registry_records.hpp"
#include "driver/gpus.hpp"
#include "proto/liveness.hpp"

namespace cuev::daemon {

using proto::Kind;
using proto::Op;
using proto::Request;

RequestHandler::RequestHandler(boost::asio::io_context& io, TableAllocator& table, DriverFiles& files,
                               std::size_t max_buffers, Send send)
    : send_(std::move(send)),
      quota_(max_buffers),
      gpus_(io, files, std::bind_front(&RequestHandler::lose_helper, this)),
      registry_(table,
                {.process = [&table](ClientId client) { return proto::process_is_alive(table.fd(), client); },
                 .family = [&table](ClientId client) { return proto::family_is_alive(table.fd(), client); }}),
      snapshots_(io, background_, registry_.state()) {}

void RequestHandler::reporting_errors(ClientId client, std::uint64_t id,
                                      const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    // With no id, a failure would say that the daemon is hanging up.
    if (id != 0) send_(client, {proto::failure(id, error)});
  }
}

void RequestHandler::handle(ClientId client, const Request& request, support::UniqueFd attached) {
  reporting_errors(client, request.id, [&] { dispatch(client, request, std::move(attached)); });
}

void RequestHandler::dispatch(ClientId client, const Request& request, support::UniqueFd attached) {
  proto::check_version(request.needs, "client", "daemon");
  ChannelRoles& channels = registry_.state().channels;
  switch (request.op) {
    case Op::create:
      return create(client, request, std::move(attached));
    case Op::open:
      return open(client, request);
    case Op::close:
      pending_.take(client, request.hold);
      if (request.cancel) return registry_.cancel(client, request.hold, request.token, Clock::now());
      return registry_.close(client, request.hold, request.linger);
    case Op::broken:
      return note_broken(registry_.state(), client, request.hold);
    case Op::describe:
      return ChannelRoles::describe(channels.find_part(request.table, request.channel, Kind::channel), client,
                                    {request.role, request.awaited});
    case Op::saw_end:
      return channels.note_end_seen(channels.find_part(request.table, request.channel, Kind::channel),
                                    client);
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

void RequestHandler::create(ClientId client, const Request& request, support::UniqueFd attached) {
  if (request.kind == Kind::unknown) {
    throw InvalidArgument("cuevd " CUEV_VERSION " does not know that kind; upgrade it, and restart it");
  }
  if (request.kind == Kind::buffer && request.bytes == 0)
    throw InvalidArgument("a buffer needs at least 1 byte");
  if (auto existing = registry_.create_existing(client, request)) return send_(client, std::move(*existing));

  if (request.kind == Kind::counter) return finish_create(client, request, nullptr);
  if (request.kind != Kind::ipc) quota_.require_room();
  if (request.kind == Kind::channel) {
    request.shape.check();
    return finish_create(client, request,
                         freed_in_background(allocate_host_buffer(request.shape.control_bytes())));
  }
  if (request.kind != Kind::ipc && request.gpu.empty())
    return finish_create(client, request, freed_in_background(allocate_host_buffer(request.bytes)));
  if (!driver::is_uuid(request.gpu)) throw InvalidArgument("that is not a GPU's UUID; see `nvidia-smi -L`");
  if (!request.self_made) return create_on_gpu(client, request);

  auto resources = std::make_shared<ObjectResources>();
  resources->gpu = request.gpu;
  if (request.kind == Kind::ipc) return finish_create(client, request, std::move(resources));
  resources->bytes = request.bytes;
  resources->memory = std::move(attached);
  finish_create(client, request, freed_in_background(std::move(resources)));
}

// The name is not reserved meanwhile: whoever finishes first gets it, and the loser's resources are dropped.
void RequestHandler::create_on_gpu(ClientId client, const Request& request) {
  gpus_.require_ready(request.gpu);
  pending_.add(client, request);
  gpus_.make(request, [this, client, id = request.id](ResourcesPtr made, proto::Reply failure) {
    // A worker frees its own.
    if (made && made->helper != nullptr && made->memory) made = freed_in_background(std::move(made));
    const auto wanted = pending_.take(client, id);
    if (!wanted) return;
    failure.id = id;
    if (!made) return send_(client, {std::move(failure)});
    reporting_errors(client, id, [&] { finish_create(client, *wanted, std::move(made)); });
  });
}

void RequestHandler::finish_create(ClientId client, const Request& request, ResourcesPtr resources) {
  if (request.kind == Kind::buffer && !resources->memory)
    throw LimitExceeded(
        "the daemon had no descriptor for the memory; close some buffers, or raise its `ulimit -n`");
  if (request.timing && noun(request.kind) == "event") resources = with_timestamps(resources);
  if (resources && resources->memory) {
    quota_.require_room();
    resources = quota_.charge(std::move(resources));
  }
  send_(client, registry_.create(client, request, std::move(resources)));
  if (request.name) answer_opens_of(*request.name);
}

void RequestHandler::fail_creates_on(const std::string& gpu, const std::exception& error) {
  for (const auto& [client, request] : pending_.take_creates_on(gpu))
    send_(client, {proto::failure(request.id, error)});
}

void RequestHandler::lose_helper(const void* helper, const std::string& gpu, std::uint32_t pid) {
  withdraw_handles_of(registry_.state(), helper, {pid, "cuevd"});
  fail_creates_on(gpu,
                  proto::Referral("the helper for " + gpu + " has ended; try again", proto::Maker::helper));
}

ResourcesPtr RequestHandler::freed_in_background(ResourcesPtr resources) {
  return destroyed_on(background_.get_executor(), std::move(resources));
}

void RequestHandler::open(ClientId client, const Request& request) {
  if (auto response = registry_.open(client, request)) {
    if (request.channel == 0) return send_(client, std::move(*response));
    const std::string channel = registry_.state().objects.all().at(request.channel).name;
    send_(client, std::move(*response));
    // Its consumers may have given up on a producer, and be waiting for the next channel.
    return answer_opens_of(channel);
  }
  if (displaced_) {
    throw InvalidArgument(
        "it is not at this process's daemon, whose socket was deleted and then taken by another "
        "daemon; restart the processes that began before that");
  }
  if (request.wait && request.name) return pending_.add(client, request);
  if (!request.name) throw NotFound("it has gone: every holder closed it, or its daemon stopped");
  if (request.suggest) throw name_not_found(registry_.state(), *request.name, request.kind);
  throw NotFound("nothing has that name");
}

void RequestHandler::answer_opens_of(const std::string& name) {
  for (const auto& [waiter, request] : pending_.take_opens_of(name)) handle(waiter, request);
}

void RequestHandler::handle_inspector(ClientId peer, std::uint32_t pid, const Request& request) {
  reporting_errors(peer, request.id, [&] {
    if (request.op == Op::snapshot) return start_snapshot(peer, pid, request);
    break_by_name(registry_.state(), request.name.value_or(""),
                  {pid, request.program.substr(0, sizeof(proto::ProgramName))});
    send_(peer, {{.id = request.id}});
  });
}

void RequestHandler::start_snapshot(ClientId peer, std::uint32_t pid, const Request& request) {
  snapshots_.require_room();
  pending_.add(peer, request);
  snapshots_.start({.request = request.id,
                    .add_rows = [this, pid](proto::Snapshot& snapshot) { add_to(snapshot, pid); },
                    .done =
                        [this, peer](const Response& response) {
                          if (pending_.take(peer, response.reply.id)) send_(peer, response);
                        }});
}

void RequestHandler::add_to(proto::Snapshot& snapshot, std::uint32_t asker_pid) const {
  const auto now = Clock::now();
  snapshot.daemon = {CUEV_VERSION, static_cast<std::uint32_t>(::getpid()), asker_pid,
                     support::milliseconds(now - started_)};
  registry_.state().table.add_to(snapshot);
  snapshot.usage.push_back({"buffers", quota_.used(), quota_.limit()});
  snapshot.usage.push_back({"tokens", registry_.state().tokens.all().size(), TokenStore::kMaxTokens});
  pending_.add_to(snapshot);
  for (const auto& [uuid, busy] : gpus_.busy_times(now))
    snapshot.gpus.push_back(
        {.uuid = uuid, .ipc_limit = GpuExporter::kMaxEvents, .busy_ms = support::milliseconds(busy)});
}

void RequestHandler::restore(const nlohmann::json& saved,
                             const std::function<support::UniqueFd(std::uint64_t)>& memory_of) {
  restore_registry(registry_.state(), saved, [&](std::uint64_t id, ObjectResources resources) {
    resources.memory = memory_of(id);
    resources.is_lost = !resources.memory;
    return quota_.charge(freed_in_background(std::make_shared<const ObjectResources>(std::move(resources))));
  });
}

void RequestHandler::set_displaced(bool displaced) {
  displaced_ = displaced;
  if (!displaced) return;
  for (const auto& [client, request] : pending_.take_opens()) handle(client, request);
}

void RequestHandler::tick(Clock::time_point now) {
  registry_.tick(now);
  for (const auto& [gpu, busy] : gpus_.busy_times(now)) {
    if (busy >= GpuDispatcher::kStuckAfter) fail_creates_on(gpu, GpuDispatcher::stuck_error(gpu));
  }
}

void RequestHandler::remove_client(ClientId client) {
  hang_up(client);
  registry_.remove_client(client);
}

}  // namespace cuev::daemon
