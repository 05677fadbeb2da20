#pragma once

#include <cuev/errors.hpp>
#include <functional>
#include <memory>

#include "client/event/core/event_core.hpp"

namespace cuev::detail {

// As `SharedEvent::on_broken`. The result has an opening of its own, which outlasts `event`.
std::shared_ptr<void> subscribe_to_break(const EventCore& event,
                                         std::function<void(const PeerLost&)> callback);

}  // namespace cuev::detail
