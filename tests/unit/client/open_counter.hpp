#pragma once

#include "client/connection/session_list.hpp"
#include "client/event/open_event.hpp"
#include "tests/harness/fixtures.hpp"

namespace cuev::test {

// A counter, as a program sees it and as a second opening inside the library.
class OpenCounterTest : public DaemonTest {
 protected:
  ~OpenCounterTest() override { event->close(); }

  std::shared_ptr<detail::OpenEvent> open_counter(detail::OpenEvent::Wording wording = {}) {
    const auto endpoint = std::make_shared<detail::Endpoint>(detail::Endpoint{daemon.socket(), kLongTimeout});
    return detail::OpenEvent::open({endpoint, detail::SessionList::get().connect(*endpoint)},
                                   daemon.table().status(0).generation, kLongTimeout, std::move(wording));
  }

  SharedEvent counter = client.create_counter("counter");
  std::shared_ptr<detail::OpenEvent> event = open_counter();
};

}  // namespace cuev::test
