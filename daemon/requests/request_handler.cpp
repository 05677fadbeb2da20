#include "daemon/requests/request_handler.hpp"

#include <cuev/errors.hpp>

#include "daemon/registry/event_breaks.hpp"
#include "daemon/registry/name_lookup.hpp"
#include "daemon/registry/registry_records.hpp"
#include "driver/gpus.hpp"
#include "proto/liveness.hpp"

namespace cuev::daemon {
namespace {

using proto::Kind;
using proto::Request;

template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <class... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

Requester requester_of(ClientId client, const Request& request) {
  return {client, request.id, request.version};
}

}  // namespace

RequestHandler::RequestHandler(boost::asio::io_context& io, TableAllocator& table, DriverFiles& files,
                               std::size_t max_buffers, Send send, bool links_kept)
    : io_(io),
      send_(std::move(send)),
      links_kept_(links_kept),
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
  const Requester from = requester_of(client, request);
  ChannelRoles& channels = registry_.state().channels;
  const Overloaded handlers{
      [&](const proto::Create& /*create*/) { create(client, request, std::move(attached)); },
      [&](const proto::JoinAsConsumer& /*join*/) { create(client, request, std::move(attached)); },
      [&](const proto::CreateChannel& channel) { create_channel(from, channel); },
      [&](const proto::CreateQueue& queue) { create_queue(from, queue); },
      [&](const proto::AttachSegment& attach) {
        send_(client, {{request.id, proto::SegmentAttached{registry_.attach_segment(client, attach)}}});
      },
      [&](const proto::Revoke& revoke) { registry_.revoke(revoke); },
      [&](const proto::ExpectEnd& end) {
        if (const Opening* opening = registry_.state().clients.find_opening(client, end.opening))
          QueueStore::expect_end_of(*opening->object, end.pid, Clock::now());
        send_(client, {{request.id, proto::Done{}}});
      },
      [&](const proto::TakeRole& role) { registry_.take_role(client, role); },
      [&](const proto::OpenByName& open) { open_by_name(client, request, open); },
      [&](const proto::OpenById& open) { open_by_id(from, open); },
      [&](const proto::JoinAsProducer& join) { join_as_producer(from, join); },
      [&](const proto::Close& close) {
        pending_.take(client, close.opening);
        registry_.close(client, close.opening, close.linger);
      },
      [&](const proto::Cancel& cancel) {
        pending_.take(client, cancel.request);
        registry_.cancel(client, cancel.request, cancel.token, Clock::now());
      },
      [&](const proto::ReportBroken& report) { note_broken(registry_.state(), client, report.opening); },
      [&](const proto::DescribeRole& words) {
        ChannelRoles::describe(channels.find_channel(words.channel), client, {words.role, words.awaited});
      },
      [&](const proto::ReportEndSeen& report) {
        channels.note_end_seen(channels.find_channel(report.channel), client);
      },
      [&](const proto::Share& share) {
        send_(client,
              {{request.id, proto::TokenIssued{registry_.share(client, share.opening, Clock::now())}}});
      },
      [&](const proto::Remove& remove) {
        registry_.remove(remove.name);
        send_(client, {{request.id, proto::Done{}}});
      },
      [](const auto& /*other*/) {
        throw InvalidArgument("cuevd " CUEV_VERSION
                              " does not know this request; upgrade it, and restart it");
      }};
  std::visit(handlers, request.operation);
}

void RequestHandler::create(ClientId client, const Request& request, support::UniqueFd attached) {
  const proto::Create& wanted = *create_in(request);
  if (wanted.kind == Kind::unknown || wanted.kind == Kind::queue) {
    throw InvalidArgument("cuevd " CUEV_VERSION " does not know that kind; upgrade it, and restart it");
  }
  if (wanted.kind == Kind::channel) throw InvalidArgument("only an event can join a channel");
  if (wanted.kind == Kind::buffer && wanted.bytes == 0)
    throw InvalidArgument("a buffer needs at least 1 byte");
  if (auto existing = registry_.create_existing(requester_of(client, request), wanted))
    return send_(client, std::move(*existing));

  if (wanted.kind == Kind::counter) return finish_create(client, request, nullptr);
  if (wanted.kind == Kind::buffer) quota_.require_room();
  if (wanted.kind == Kind::buffer && wanted.gpu.empty()) {
    if (links_kept_ && (wanted.keep || wanted.for_kept)) return create_linkable_buffer(client, request);
    return finish_create(client, request, freed_in_background(allocate_host_buffer(wanted.bytes)));
  }
  if (!driver::is_uuid(wanted.gpu)) throw InvalidArgument("that is not a GPU's UUID; see `nvidia-smi -L`");
  if (!wanted.self_made) return create_on_gpu(client, request);

  auto resources = std::make_shared<ObjectResources>();
  resources->gpu = wanted.gpu;
  if (wanted.kind == Kind::ipc) return finish_create(client, request, std::move(resources));
  resources->bytes = wanted.bytes;
  resources->memory = std::move(attached);
  finish_create(client, request, freed_in_background(std::move(resources)));
}

// The name is not reserved meanwhile: whoever finishes first gets it, and the loser's resources are dropped.
void RequestHandler::create_on_gpu(ClientId client, const Request& request) {
  const proto::Create& wanted = *create_in(request);
  gpus_.require_ready(wanted.gpu);
  pending_.add(client, request);
  gpus_.make(wanted, [this, client, id = request.id](ResourcesPtr made, proto::Failure failure) {
    // A worker frees its own.
    if (made && made->helper != nullptr && made->memory) made = freed_in_background(std::move(made));
    finish_pending_create(client, id, std::move(made), std::move(failure));
  });
}

// Its pages are allocated now, which would hold up the socket. Ranks that all ask for it must not each get a
// copy.
void RequestHandler::create_linkable_buffer(ClientId client, const Request& request) {
  const proto::Create& wanted = *create_in(request);
  pending_.add(client, request);
  if (wanted.name && !rivals_.try_emplace(*wanted.name).second) {
    rivals_.at(*wanted.name).emplace_back(client, request.id);
    return;
  }
  boost::asio::post(background_, [this, client, id = request.id, wanted] {
    ResourcesPtr made;
    proto::Failure failure;
    try {
      made = allocate_host_buffer(wanted.bytes, true);
    } catch (const std::exception& error) {
      failure = proto::Failure::from(error);
    }
    boost::asio::post(io_, [this, client, id, name = wanted.name, made = std::move(made), failure]() mutable {
      finish_pending_create(client, id, made ? freed_in_background(std::move(made)) : nullptr, failure);
      if (name) handle_rivals_for(*name);
    });
  });
}

void RequestHandler::handle_rivals_for(const std::string& name) {
  const auto rivals = rivals_.extract(name);
  for (const auto& [client, id] : rivals.mapped()) {
    if (const auto request = pending_.take(client, id)) handle(client, *request);
  }
}

void RequestHandler::finish_pending_create(ClientId client, std::uint64_t id, ResourcesPtr made,
                                           proto::Failure failure) {
  const auto waiting = pending_.take(client, id);
  if (!waiting) return;
  if (!made) return send_(client, {{id, std::move(failure)}});
  reporting_errors(client, id, [&] { finish_create(client, *waiting, std::move(made)); });
}

void RequestHandler::finish_create(ClientId client, const Request& request, ResourcesPtr resources) {
  const proto::Create& wanted = *create_in(request);
  if (wanted.kind == Kind::buffer && !resources->memory)
    throw LimitExceeded(
        "the daemon had no descriptor for the memory; close some buffers, or raise its `ulimit -n`");
  if (wanted.timing && noun(wanted.kind) == "event") resources = with_timestamps(resources, links_kept_);
  if (resources && resources->memory) {
    quota_.require_room();
    resources = quota_.charge(std::move(resources));
  }
  const Requester from = requester_of(client, request);
  if (const auto* join = request.get_if<proto::JoinAsConsumer>()) {
    send_(client, registry_.join_as_consumer(from, *join, std::move(resources)));
  } else {
    send_(client, registry_.create(from, wanted, std::move(resources)));
  }
  if (wanted.name) answer_opens_of(*wanted.name);
}

void RequestHandler::create_channel(const Requester& from, const proto::CreateChannel& create) {
  registry_.check_channel_name(create.name);
  quota_.require_room();
  create.shape.check();
  ResourcesPtr ring = quota_.charge(
      freed_in_background(allocate_host_buffer(create.shape.control_bytes(), links_kept_ && create.keep)));
  send_(from.client, registry_.create_channel(from, create, std::move(ring)));
  if (create.name) answer_opens_of(*create.name);
}

void RequestHandler::create_queue(const Requester& from, const proto::CreateQueue& create) {
  if (auto existing = registry_.open_existing_queue(from, create))
    return send_(from.client, std::move(*existing));
  quota_.require_room();
  ResourcesPtr control =
      quota_.charge(allocate_host_buffer(sizeof(proto::QueueMemory), links_kept_ && create.name));
  send_(from.client, registry_.create_queue(from, create, std::move(control)));
  if (create.name) answer_opens_of(*create.name);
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

void RequestHandler::open_by_name(ClientId client, const Request& request, const proto::OpenByName& open) {
  if (auto response = registry_.open(requester_of(client, request), open))
    return send_(client, std::move(*response));
  check_not_displaced();
  if (open.wait) return pending_.add(client, request);
  if (open.suggest) throw name_not_found(registry_.state(), open.name, open.kind);
  throw NotFound("nothing has that name");
}

void RequestHandler::open_by_id(const Requester& from, const proto::OpenById& open) {
  if (auto response = registry_.open(from, open)) return send_(from.client, std::move(*response));
  check_not_displaced();
  throw NotFound("it has gone: every holder closed it, or its daemon stopped");
}

void RequestHandler::join_as_producer(const Requester& from, const proto::JoinAsProducer& join) {
  send_(from.client, registry_.join_as_producer(from, join));
  // Its consumers may have given up on a producer, and be waiting for the next channel.
  answer_opens_of(registry_.state().objects.all().at(join.channel.object).name);
}

void RequestHandler::check_not_displaced() const {
  if (!displaced_) return;
  throw InvalidArgument(
      "it is not at this process's daemon, whose socket was deleted and then taken by another "
      "daemon; restart the processes that began before that");
}

void RequestHandler::answer_opens_of(const std::string& name) {
  for (const auto& [waiter, request] : pending_.take_opens_of(name)) handle(waiter, request);
}

bool RequestHandler::is_inspection(const Request& request) {
  return request.get_if<proto::TakeSnapshot>() != nullptr || request.get_if<proto::BreakByName>() != nullptr;
}

void RequestHandler::handle_inspector(ClientId peer, std::uint32_t pid, const Request& request) {
  reporting_errors(peer, request.id, [&] {
    const auto* wanted = request.get_if<proto::BreakByName>();
    if (wanted == nullptr) return start_snapshot(peer, pid, request);
    break_by_name(registry_.state(), wanted->name,
                  {pid, wanted->program.substr(0, sizeof(proto::ProgramName))});
    send_(peer, {{request.id, proto::Done{}}});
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
