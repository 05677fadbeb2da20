// How a daemon that a client started detaches from it. Its output stays connected until the daemon is ready,
// so that the client can report a failure to start.
#pragma once

namespace cuev::daemon {

// Closes inherited descriptors, and carries on in a new session as nobody's child.
void detach();

void silence_output();

// For a helper or a standby, which has no socket for the client to try. It writes nothing more.
void announce_readiness();

}  // namespace cuev::daemon
