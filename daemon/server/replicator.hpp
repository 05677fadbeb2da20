#pragma once

#include "daemon/requests/request_handler.hpp"
#include "daemon/server/peers.hpp"
#include "daemon/socket/acceptor.hpp"
#include "daemon/standby/job_store.hpp"
#include "daemon/standby/journal.hpp"
#include "daemon/standby/standby_links.hpp"

namespace cuev::daemon {

// Keeps the standbys (daemon/standby/standby.hpp) able to take over. Each handler, and each request, is one
// change. Its descriptors go to the standbys first, then its records to the journal, and then its replies to
// the clients. So a successor repeats what has no record, and resends what may have had no reply.
// A job store (daemon/standby/job_store.hpp) gets the descriptors as a standby does, once an object is kept.
class Replicator {
 public:
  Replicator(const TableAllocator& table, RequestHandler& handler, const Peers& peers, Acceptor& acceptor)
      : table_(table), handler_(handler), peers_(peers), acceptor_(acceptor) {}

  // From the first standby or stored object on. Until then nothing here costs anything.
  [[nodiscard]] bool has_journal() const { return journal_.has_value(); }
  [[nodiscard]] bool has_open_store() const { return store_ && store_->is_open(); }
  StandbyLinks& standbys() { return standbys_; }

  // Starts a journal, unless there is one. Throws if it cannot.
  void require_journal();
  void add_standby(Connection::Socket socket, const std::string& domain);

  // For a successor: it adopts the journal, restores its peers, and then writes the whole state.
  void adopt_journal(Journal journal) { journal_ = std::move(journal); }
  void write_whole_state();

  // Not before that.
  void use_store(JobStore store) { store_ = std::move(store); }

  // A reply to a client waits for `commit`, since it must not get ahead of the journal.
  void send(ClientId client, Response response);
  void mark_changed(ClientId client);
  void listener_changed();
  void commit();

  void hand_over();    // a standby takes over
  void end_journal();  // the standbys and the store end too

 private:
  [[nodiscard]] nlohmann::json record_of(ClientId client) const;
  [[nodiscard]] nlohmann::json save() const;
  [[nodiscard]] SharedFd fd_for(const std::string& name) const;
  void open_store_if_needed();
  void send_descriptor(const std::string& name, const SharedFd& fd);
  void write_changes();

  const TableAllocator& table_;
  RequestHandler& handler_;
  const Peers& peers_;
  Acceptor& acceptor_;
  std::optional<JobStore> store_;  // none outside a step, or once it has failed
  std::optional<Journal> journal_;
  StandbyLinks standbys_;
  std::set<std::string> replicated_;  // the names of the descriptors that standbys are to have
  std::set<ClientId> changed_peers_;
};

}  // namespace cuev::daemon
