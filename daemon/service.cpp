#include "daemon/service.hpp"

#include <fmt/format.h>
#include <malloc.h>

#include <boost/asio/post.hpp>
#include <cuev/errors.hpp>

#include "driver/gpus.hpp"
#include "proto/liveness.hpp"

namespace cuev::daemon {

using proto::Kind;
using proto::Op;
using proto::Request;

Service::Service(boost::asio::io_context& io, TableOwner& table, DriverFiles& files, std::size_t max_buffers,
                 Send send)
    : io_(io),
      table_(table),
      files_(files),
      send_(std::move(send)),
      max_buffers_(max_buffers),
      registry_(
          table,
          {.process = [&table](ClientId client) { return proto::process_is_alive(table.fd(), client); },
           .family = [&table](ClientId client) { return proto::family_is_alive(table.fd(), client); }}) {}

void Service::reporting_errors(ClientId client, std::uint64_t id, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    // With no id, a failure would say that the daemon is hanging up.
    if (id != 0) send_(client, {proto::failure(id, error)});
  }
}

void Service::handle(ClientId client, const Request& request, support::UniqueFd attached) {
  reporting_errors(client, request.id, [&] { dispatch(client, request, std::move(attached)); });
}

void Service::dispatch(ClientId client, const Request& request, support::UniqueFd attached) {
  proto::check_version(request.needs, "client", "daemon");
  switch (request.op) {
    case Op::create:
      return create(client, request, std::move(attached));
    case Op::open:
      return open(client, request);
    case Op::close:
      unanswered_.take(client, request.hold);
      if (request.cancel) return registry_.cancel(client, request, Clock::now());
      return registry_.close(client, request.hold, request.linger);
    case Op::broken:
      return registry_.note_broken(client, request.hold);
    case Op::describe:
      return registry_.describe_end(client, request);
    case Op::saw_end:
      return registry_.note_end_seen(client, request);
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

void Service::create(ClientId client, const Request& request, support::UniqueFd attached) {
  if (request.kind == Kind::unknown) {
    throw InvalidArgument("cuevd " CUEV_VERSION " does not know that kind; upgrade it, and restart it");
  }
  if (request.kind == Kind::buffer && request.bytes == 0)
    throw InvalidArgument("a buffer needs at least 1 byte");
  if (auto existing = registry_.create_existing(client, request)) return send_(client, std::move(*existing));

  if (request.kind == Kind::counter) return finish_create(client, request, nullptr);
  if (request.kind != Kind::ipc) require_room_for_buffer();
  if (request.kind == Kind::channel) {
    request.shape.check();
    return finish_create(client, request, make_host_buffer(request.shape.control_bytes()));
  }
  if (request.kind != Kind::ipc && request.gpu.empty())
    return finish_create(client, request, make_host_buffer(request.bytes));
  if (!driver::is_uuid(request.gpu)) throw InvalidArgument("that is not a GPU's UUID; see `nvidia-smi -L`");
  if (request.self_made) return create_self_made(client, request, std::move(attached));
  create_on_gpu(client, request);
}

void Service::restore(const nlohmann::json& state,
                      const std::function<support::UniqueFd(std::uint64_t)>& memory_of) {
  const std::size_t limit = std::exchange(max_buffers_, SIZE_MAX);  // the last daemon's may have been higher
  registry_.restore(state, [&](std::uint64_t id, Backing backing) {
    backing.memory = memory_of(id);
    backing.is_lost = !backing.memory;
    return counted(dropped_on(chores_.get_executor(), std::make_shared<const Backing>(std::move(backing))));
  });
  max_buffers_ = limit;
}

void Service::finish_create(ClientId client, const Request& request, BackingPtr backing) {
  if (request.kind == Kind::buffer && !backing->memory)
    throw LimitExceeded(
        "the daemon had no descriptor for the memory; close some buffers, or raise its `ulimit -n`");
  if (request.timing && noun(request.kind) == "event") backing = with_stamps(backing);
  if (backing && backing->memory) backing = counted(std::move(backing));
  send_(client, registry_.create(client, request, std::move(backing)));
  if (request.name) answer_opens_of(*request.name);
}

void Service::answer_opens_of(const std::string& name) {
  for (const auto& [waiter, open] : unanswered_.take_opens_of(name)) handle(waiter, open);
}

void Service::require_room_for_buffer() const {
  if (buffers_ < max_buffers_) return;
  throw LimitExceeded(
      fmt::format("the daemon already has its limit of {} buffers, channels and events with timing; close "
                  "some, or start cuevd with a larger `ulimit -Hn`",
                  max_buffers_));
}

BackingPtr Service::counted(BackingPtr buffer) {
  require_room_for_buffer();
  ++buffers_;
  const Backing* contents = buffer.get();
  return {contents, [this, buffer = std::move(buffer)](const Backing* /*contents*/) mutable {
            --buffers_;
            buffer.reset();
          }};
}

BackingPtr Service::make_host_buffer(std::uint64_t bytes) {
  return dropped_on(chores_.get_executor(), allocate_host_buffer(bytes));
}

void Service::open(ClientId client, const Request& request) {
  if (auto answer = registry_.open(client, request)) {
    if (request.channel == 0) return send_(client, std::move(*answer));
    const std::string channel = answer->reply.name.substr(0, answer->reply.name.rfind('#'));
    send_(client, std::move(*answer));
    // Its consumers may have given up on a producer, and be waiting for the next channel.
    return answer_opens_of(channel);
  }
  if (displaced_) {
    throw InvalidArgument(
        "it is not at this process's daemon, whose socket was deleted and then taken by another "
        "daemon; restart the processes that began before that");
  }
  if (request.wait && request.name) return unanswered_.add(client, request);
  if (!request.name) throw NotFound("it has gone: every holder closed it, or its daemon stopped");
  throw NotFound("nothing has that name" +
                 (request.suggest ? registry_.suggest(*request.name, request.kind) : ""));
}

void Service::handle_onlooker(ClientId peer, std::uint32_t pid, const Request& request) {
  reporting_errors(peer, request.id, [&] {
    if (request.op == Op::snapshot) return start_snapshot(peer, pid, request);
    registry_.break_by_name(request.name.value_or(""),
                            {pid, request.program.substr(0, sizeof(proto::ProgramName))});
    send_(peer, {{.id = request.id}});
  });
}

void Service::add_to(proto::Snapshot& snapshot, std::uint32_t asker_pid) const {
  const auto now = Clock::now();
  snapshot.daemon = {CUEV_VERSION, static_cast<std::uint32_t>(::getpid()), asker_pid,
                     support::milliseconds(now - started_)};
  table_.add_to(snapshot);
  snapshot.usage.push_back({"buffers", buffers_, max_buffers_});
  snapshot.usage.push_back({"tokens", registry_.token_count(), Registry::kMaxTokens});
  unanswered_.add_to(snapshot);
  for (const auto& [uuid, busy] : busy_times(now))
    snapshot.gpus.push_back(
        {.uuid = uuid, .ipc_limit = Exporter::kMaxEvents, .busy_ms = support::milliseconds(busy)});
}

void Service::start_snapshot(ClientId peer, std::uint32_t pid, const Request& request) {
  if (snapshots_ >= kMaxSnapshots) {
    throw LimitExceeded(fmt::format("the daemon is already writing {} surveys; try again", kMaxSnapshots));
  }
  unanswered_.add(peer, request);
  ++snapshots_;
  continue_snapshot(peer, pid, request.id, {});
}

// Only the copying is done here, in steps with other requests between them.
void Service::continue_snapshot(ClientId peer, std::uint32_t pid, std::uint64_t id, SnapshotDraft draft) {
  try {
    if (!registry_.add_some_to(draft)) {
      return boost::asio::post(io_, [this, peer, pid, id, draft = std::move(draft)]() mutable {
        continue_snapshot(peer, pid, id, std::move(draft));
      });
    }
    add_to(draft.snapshot, pid);
  } catch (const std::exception& error) {
    return end_snapshot(peer, {proto::failure(id, error)});
  }
  boost::asio::post(chores_, [this, peer, id, draft = std::move(draft)]() mutable {
    Answer answer{{.id = id}};
    try {
      answer.fd = std::make_shared<const support::UniqueFd>(proto::write_snapshot(std::move(draft).finish()));
    } catch (const std::exception& error) {
      answer.reply = proto::failure(id, error);
    }
    ::malloc_trim(0);  // a large snapshot would otherwise double the daemon for good
    boost::asio::post(io_, [this, peer, answer = std::move(answer)] { end_snapshot(peer, answer); });
  });
}

void Service::end_snapshot(ClientId peer, const Answer& answer) {
  --snapshots_;
  if (unanswered_.take(peer, answer.reply.id)) send_(peer, answer);
}

void Service::set_displaced(bool displaced) {
  displaced_ = displaced;
  if (!displaced) return;
  for (const auto& [client, open] : unanswered_.take_opens()) handle(client, open);
}

void Service::tick(Clock::time_point now) {
  registry_.tick(now);
  fail_stuck_creates(now);
}

void Service::remove_client(ClientId client) {
  hang_up(client);
  registry_.remove_client(client);
}

}  // namespace cuev::daemon
