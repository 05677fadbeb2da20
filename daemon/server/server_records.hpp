// The server's own records in the journal. Daemons of other releases read them, so no key may change.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "proto/table.hpp"

namespace cuev::proto {

inline void to_json(nlohmann::json& record, const Layout& layout) {
  record = {{"events", layout.events},
            {"seats", layout.holders},
            {"clients", layout.clients},
            {"has_gates", layout.has_gates}};
}

inline void from_json(const nlohmann::json& record, Layout& layout) {
  layout = {record.at("events"), record.at("seats"), record.at("clients"), record.at("has_gates")};
}

}  // namespace cuev::proto

namespace cuev::daemon {

// The fields' names are the keys.
struct PeerRecord {
  bool has_fd = false;
  bool locked = false;
  std::uint64_t last_request = 0;
  std::vector<std::string> unanswered = {};  // its pending requests, as lines
  std::vector<std::string> unsent = {};      // its replies; the first may be only the end of one
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerRecord, has_fd, locked, last_request, unanswered, unsent)

}  // namespace cuev::daemon
