use std::fmt;

use crate::{ffi, sys};

/// Why a call failed. Each kind has a message that says what happened, and what to do about it.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Error {
    /// The call cannot work as it was made.
    InvalidArgument(String),
    /// The daemon cannot be reached, or has gone.
    DaemonLost(String),
    /// No object has that name or token.
    NotFound(String),
    /// The name is taken.
    AlreadyExists(String),
    /// The time ran out. Nothing changed, so the call can be repeated.
    Timeout(String),
    /// The process that was waited for has died.
    PeerLost(String),
    /// The other side has closed the object.
    Closed(String),
    /// A limit of the daemon, the driver or the machine is reached.
    LimitExceeded(String),
    /// A time was asked of a record that has not completed.
    NotComplete(String),
    /// The CUDA driver is missing, lacks a capability, or failed.
    Cuda(String),
    /// Any other failure.
    Other(String),
}

/// The result of a call of cuev.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Error::*;
        let (InvalidArgument(text)
        | DaemonLost(text)
        | NotFound(text)
        | AlreadyExists(text)
        | Timeout(text)
        | PeerLost(text)
        | Closed(text)
        | LimitExceeded(text)
        | NotComplete(text)
        | Cuda(text)
        | Other(text)) = self;
        formatter.write_str(text)
    }
}

impl std::error::Error for Error {}

pub(crate) const END_OF_STREAM: sys::Status = 10;

#[inline]
pub(crate) fn check(status: sys::Status) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(last_error(status))
    }
}

#[cold]
fn last_error(status: sys::Status) -> Error {
    let kind = match status {
        2 => Error::InvalidArgument,
        3 => Error::DaemonLost,
        4 => Error::NotFound,
        5 => Error::AlreadyExists,
        6 => Error::Timeout,
        7 => Error::PeerLost,
        8 | END_OF_STREAM => Error::Closed,
        9 => Error::LimitExceeded,
        11 => Error::NotComplete,
        12 => Error::Cuda,
        _ => Error::Other,
    };
    kind(unsafe { ffi::text_at(sys::cuev_last_error()) })
}
