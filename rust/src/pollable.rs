use std::os::unix::io::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::error::{check, Result};
use crate::ffi::{self, Owner};
use crate::{sys, Event, Ticket};

/// A descriptor for `poll`, mio or tokio's `AsyncFd`. Do not read it.
///
/// It becomes readable when the call that it stands for would not wait, whether that would succeed or fail, and
/// stays so until it is reset. Then make the call with a timeout of zero.
#[derive(Debug)]
pub struct Pollable {
    owner: Owner,
    fd: RawFd,
}

impl Pollable {
    pub(crate) fn open(call: impl FnOnce(*mut sys::Handle) -> sys::Status) -> Result<Self> {
        let owner = Owner::open(sys::cuev_pollable_close, call)?;
        let fd = ffi::output(|fd| unsafe { sys::cuev_pollable_fd(owner.handle, fd) })?;
        Ok(Self { owner, fd })
    }

    /// Waits anew for the same call.
    pub fn reset(&mut self) -> Result<()> {
        check(unsafe { sys::cuev_pollable_reset(self.owner.handle) })
    }

    /// Waits for another ticket, with the same descriptor.
    pub fn reset_to(&mut self, event: &Event, ticket: Ticket) -> Result<()> {
        check(unsafe { sys::cuev_pollable_reset_to(self.owner.handle, event.0.handle, ticket.0) })
    }
}

impl AsRawFd for Pollable {
    fn as_raw_fd(&self) -> RawFd {
        self.fd
    }
}

impl AsFd for Pollable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // It is open until `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}
