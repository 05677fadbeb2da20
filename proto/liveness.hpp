// Death is what the kernel says. Each client has two locks on bytes of the table's file:
//
// - Its process lock is a POSIX lock, which goes at exit or exec and is not inherited. It also goes when the
//   process closes *any* descriptor of the file.
// - Its family lock belongs to the open file, so it lasts while the client or any forked descendant has the
//   table. That is as long as the driver keeps a killed client's GPU work running.
//
// The daemon has the family lock of client 0.
#pragma once

#include <cstdint>

#include "support/unique_fd.hpp"

namespace cuev::proto {

// A new open file of the table for one client, with its family lock taken.
support::UniqueFd open_for_client(int table_fd, std::uint64_t client);

void take_process_lock(int table_fd, std::uint64_t client);

bool process_is_alive(int table_fd, std::uint64_t client);
bool family_is_alive(int table_fd, std::uint64_t client);

void take_daemon_lock(int table_fd);
inline bool daemon_is_alive(int table_fd) { return family_is_alive(table_fd, 0); }

// Whether any other open file of the table has a lock.
bool anyone_is_alive(int table_fd);

}  // namespace cuev::proto
