#pragma once

#include <stdexcept>
#include <string>

#include <cuev/export.hpp>

namespace cuev {

/// The base of every error that cuev throws.
class CUEV_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  /// The name of the class, such as "PeerLost". A class from outside this header gives that of its base.
  [[nodiscard]] virtual const char* type_name() const noexcept { return "Error"; }
};

/// The timeout passed first. Nothing changed, so the call can be repeated.
class CUEV_API TimeoutError : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "TimeoutError"; }
};

/// A recorder died before the ticket completed, or a channel or a queue lost its other side.
class CUEV_API PeerLost : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "PeerLost"; }
};

/// The last recorder closed the event before the ticket, or the object itself is closed.
class CUEV_API Closed : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "Closed"; }
};

/// A channel's producer has closed it, and every message has been received.
class CUEV_API EndOfStream : public Closed {
 public:
  using Closed::Closed;
  [[nodiscard]] const char* type_name() const noexcept override { return "EndOfStream"; }
};

/// The daemon cannot be reached, or has gone.
class CUEV_API DaemonLost : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "DaemonLost"; }
};

/// No object has that name or token.
class CUEV_API NotFound : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "NotFound"; }
};

/// The name is taken.
class CUEV_API AlreadyExists : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "AlreadyExists"; }
};

/// A limit of the daemon, the driver or the machine is reached.
class CUEV_API LimitExceeded : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "LimitExceeded"; }
};

/// The call cannot work as it was made.
class CUEV_API InvalidArgument : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "InvalidArgument"; }
};

/// A time was asked of an event that was created without timing.
class CUEV_API TimingDisabled : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
  [[nodiscard]] const char* type_name() const noexcept override { return "TimingDisabled"; }
};

/// A time was asked of an event that has not been recorded.
class CUEV_API NotRecorded : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
  [[nodiscard]] const char* type_name() const noexcept override { return "NotRecorded"; }
};

/// A time was asked of an event whose record has not completed yet.
class CUEV_API NotComplete : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "NotComplete"; }
};

/// A time was asked of a shared event's ticket whose stamp newer records have replaced.
class CUEV_API TicketTooOld : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
  [[nodiscard]] const char* type_name() const noexcept override { return "TicketTooOld"; }
};

/// The stop token of the thread's `InterruptScope` ended a wait. As after a timeout, nothing changed.
class CUEV_API Cancelled : public Error {
 public:
  using Error::Error;
  [[nodiscard]] const char* type_name() const noexcept override { return "Cancelled"; }
};

/// The CUDA driver is missing, lacks a capability, or failed.
class CUEV_API CudaError : public Error {
 public:
  CudaError(const std::string& message, int code) : Error(message), code_(code) {}
  [[nodiscard]] const char* type_name() const noexcept override { return "CudaError"; }

  /// The driver's `CUresult`.
  [[nodiscard]] int code() const noexcept { return code_; }

 private:
  int code_;
};

}  // namespace cuev
