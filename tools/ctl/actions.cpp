// The commands that change something. As text they print only a ticket, so that a script can capture it.
#include <iostream>

#include "support/deadline.hpp"
#include "support/format.hpp"
#include "support/text.hpp"
#include "tools/ctl/daemons.hpp"
#include "tools/ctl/output.hpp"

namespace cuev::ctl {
namespace {

using namespace std::chrono_literals;

void print_result(const Options& options, const std::string& socket, const std::string& name,
                  std::optional<Ticket> ticket = {}) {
  Json result{{"name", name}, {"socket", socket}};
  if (ticket) result["ticket"] = ticket->value();
  if (options.json) return print(result);
  if (ticket) std::cout << *ticket << '\n';
}

// The library's message would give only the time that was left for this step.
void synchronize(const SharedEvent& event, Ticket ticket, const Options& options,
                 support::Deadline deadline) {
  try {
    event.synchronize(ticket, deadline.left());
  } catch (const TimeoutError&) {
    throw TimeoutError(support::format(
        "timed out after {:g} s waiting for ticket {} of event {} (issued {}, completed {}); see "
        "`cuevctl why`, or raise --timeout",
        support::seconds(options.timeout({}).duration()), ticket.value(), support::quote(event.name()),
        event.issued().value(), event.completed().value()));
  }
}

}  // namespace

void break_waits(const Options& options, const std::string& name) {
  const std::string socket = choose_socket(options, name);
  try {
    send_request(options, socket, proto::BreakByName{name, "cuevctl"});
  } catch (const NotFound& error) {
    throw NotFound(support::format("cannot break {}: {}", support::quote(name), error.what()));
  }
  print_result(options, socket, name);
}

void create(const Options& options, const std::string& name, std::optional<int> gpu, bool timing,
            bool exist_ok) {
  const Client client = connect(options, choose_socket(options, name));
  const SharedEventOptions kept{.keep = true, .exist_ok = exist_ok, .timing = timing};
  (gpu ? client.create_event(name, Device::ordinal(*gpu), kept) : client.create_counter(name, kept)).close();
  print_result(options, client.socket(), name);
}

void record(const Options& options, const std::string& name) {
  const support::Deadline deadline(options.timeout({}).duration());
  const Client client = connect(options, choose_socket(options, name));
  const SharedEvent event = client.open_event(name, 0s);
  const Timeout timeout = options.timeout({});
  const Ticket ticket =
      event.kind() == EventKind::ipc ? event.record(Stream(), timeout) : event.record(host, timeout);
  synchronize(event, ticket, options, deadline);
  print_result(options, client.socket(), name, ticket);
}

void wait(const Options& options, const std::string& name, std::optional<std::uint64_t> ticket) {
  const support::Deadline deadline(options.timeout({}).duration());
  const Client client = connect(options, choose_socket(options, name));
  const SharedEvent event = client.open_event(name, deadline.left());
  const Ticket wanted = ticket ? Ticket{*ticket} : std::max(event.issued(), Ticket{1});
  synchronize(event, wanted, options, deadline);
  print_result(options, client.socket(), name, wanted);
}

void remove(const Options& options, const std::string& name) {
  const Client client = connect(options, choose_socket(options, name));
  client.remove(name);
  print_result(options, client.socket(), name);
}

}  // namespace cuev::ctl
