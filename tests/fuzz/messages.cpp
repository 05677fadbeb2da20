// Feeds a daemon's request handler lines from several clients. A line's first byte picks the client, and a
// line of that byte alone ends it. Besides what the sanitizers find, nothing may be left once every client
// has gone, and the journal's patches must add up to a state that a successor can take up.
#include <boost/asio/io_context.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "daemon/registry/registry_records.hpp"
#include "daemon/requests/request_handler.hpp"
#include "proto/liveness.hpp"
#include "proto/wire.hpp"

namespace {

using namespace cuev;

constexpr std::uint32_t kClients = 4;
constexpr std::uint32_t kEvents = 8;

void require(bool condition) {
  if (!condition) std::abort();
}

class FuzzedDaemon {
 public:
  FuzzedDaemon() {
    journal_.merge_patch(daemon::save_registry(handler_.registry().state()));
    handler_.registry().state().changes.track(true);
  }

  void check_journal() {
    journal_.merge_patch(daemon::take_registry_changes(handler_.registry().state()));
    nlohmann::json state;
    state.merge_patch(daemon::save_registry(handler_.registry().state()));
    require(journal_ == state);
  }

  void handle_line(std::string_view line) {
    const daemon::ClientId client = 1 + static_cast<unsigned char>(line.front()) % kClients;
    line.remove_prefix(1);
    if (line.empty()) return remove(client);
    if (present_.insert(client).second) handler_.add_client(client, {});
    try {
      static_cast<void>(proto::ReceivedReply(line).as<proto::Failure>());
    } catch (const InvalidArgument&) {
      // Expected: a client would hang up.
    }
    try {
      proto::Request request = proto::decode_request(line);
      const std::string again = proto::encode(request);
      require(proto::decode_request(again).operation.index() == request.operation.index());
      std::visit([this](auto& operation) { adapt(operation); }, request.operation);
      if (daemon::RequestHandler::is_inspection(request))
        return handler_.handle_inspector(client, 1, request);
      handler_.handle(client, request);
    } catch (const InvalidArgument&) {
      remove(client);
    }
  }

  void check_successor() {
    {
      daemon::TableAllocator table(support::UniqueFd(::dup(table_.fd())), table_.table().layout(),
                                   table_.id());
      daemon::Registry successor(table, {});
      daemon::restore_registry(successor.state(), journal_,
                               [&](std::uint64_t id, daemon::ObjectResources resources) {
                                 resources.memory.reset(::dup(handler_.registry().memory_of(id)->get()));
                                 return std::make_shared<const daemon::ObjectResources>(std::move(resources));
                               });
      nlohmann::json state;
      state.merge_patch(daemon::save_registry(successor.state()));
      state["last_id"] = journal_["last_id"];
      require(state == journal_);
    }
    locked(table_);  // closing the copy dropped the locks
  }

  void end() {
    check_successor();
    for (const daemon::ClientId client : present_) handler_.remove_client(client);
    present_ = {1};
    handler_.add_client(1, {});
    for (const std::string& name : names_) handler_.handle(1, {1, proto::Remove{name}});
    // The second tick ends the quarantine of what was broken.
    for (const int hours : {1, 2}) {
      check_journal();
      handler_.tick(support::Clock::now() + std::chrono::hours(hours));
    }
    check_journal();
    require(handler_.idle());
    for (std::uint32_t slot = 0; slot < kEvents; ++slot) table_.take_slot(1);
    for (std::uint32_t holder = 0; holder < table_.table().holders_used(); ++holder)
      require(table_.table().holder(holder).client == 0);
  }

 private:
  // No input could guess the table's id, and no GPU's thread may start.
  template <class Part>
  void adapt(Part& part) {
    if constexpr (requires { part.table; }) part.table = part.table == 1 ? table_.id() : part.table;
    if constexpr (requires { part.channel; }) adapt(part.channel);
    if constexpr (requires { part.done; }) adapt(part.done);
    if constexpr (std::is_same_v<Part, proto::Create>) {
      if (part.kind == proto::Kind::ipc || !part.gpu.empty()) part.gpu = "none";
    }
  }

  void remove(daemon::ClientId client) {
    handler_.remove_client(client);
    present_.erase(client);
  }

  void check(daemon::ClientId client, const proto::Reply& reply) {
    require(present_.contains(client));
    const std::string line = proto::encode(reply);
    require(line.size() <= proto::kMaxMessageBytes && proto::ReceivedReply(line).id() == reply.id);
    if (const auto* opened = std::get_if<proto::Opened>(&reply.answer)) names_.insert(opened->object.name);
  }

  // Every client counts as alive: this process holds their locks.
  static daemon::TableAllocator& locked(daemon::TableAllocator& table) {
    for (std::uint64_t client = 1; client <= kClients; ++client) proto::take_process_lock(table.fd(), client);
    return table;
  }

  std::set<daemon::ClientId> present_;
  std::set<std::string> names_;
  nlohmann::json journal_;
  boost::asio::io_context io_;
  daemon::TableAllocator table_{kEvents, kClients};
  daemon::DriverFiles files_;
  daemon::RequestHandler handler_{
      io_, locked(table_), files_, 8,
      [this](daemon::ClientId client, const daemon::Response& response) { check(client, response.reply); }};
};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDaemon fuzzed;
  proto::LineBuffer lines;
  lines.append({reinterpret_cast<const char*>(data), size});
  try {
    while (const auto line = lines.take_line()) {
      if (!line->empty()) fuzzed.handle_line(*line);
      fuzzed.check_journal();
    }
  } catch (const LimitExceeded&) {
    // Expected: the line is too long.
  }
  fuzzed.end();
  return 0;
}
