use std::time::Duration;

use crate::error::{check, Result};
use crate::ffi::{self, nanoseconds, Owner};
use crate::{sys, Client, Device, IpcHandle, Key, Pollable, Stream, Token};

/// The number of a record or a message: 1, 2, 3 and so on.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Ticket(pub u64);

impl Ticket {
    /// In a call of an event: its latest record, or the first if there is none.
    pub const LATEST: Self = Self(u64::MAX);
}

/// Options of a new [`Event`].
#[derive(Clone, Copy, Debug, Default)]
pub struct EventOptions {
    /// Count as a recorder from now, and not from the first record.
    pub recorder: bool,
    /// Keep the event and its name until [`Client::remove`].
    pub keep: bool,
    /// If a like event has the name, open it.
    pub exist_ok: bool,
    /// Allow [`Event::elapsed_ms`].
    pub timing: bool,
}

impl EventOptions {
    fn in_c(self) -> sys::Options {
        ffi::options(&[
            (self.recorder, sys::RECORDER),
            (self.keep, sys::KEEP),
            (self.exist_ok, sys::EXIST_OK),
            (self.timing, sys::TIMING),
        ])
    }
}

/// An event that several processes hold. Dropping it closes it, or in a panic abandons it.
#[derive(Debug)]
pub struct Event(pub(crate) Owner);

impl Client {
    /// Creates a counter, which is the faster kind of event and needs no GPU.
    pub fn create_counter<'n>(&self, name: impl Into<Option<&'n str>>, options: EventOptions) -> Result<Event> {
        self.create(name.into(), sys::cuev_event_close, |client, name, event| unsafe {
            sys::cuev_counter_create(client, name, &options.in_c(), event)
        })
        .map(Event::new)
    }

    /// Creates a CUDA interprocess event on a GPU.
    pub fn create_event<'n>(
        &self,
        name: impl Into<Option<&'n str>>,
        device: Device,
        options: EventOptions,
    ) -> Result<Event> {
        self.create(name.into(), sys::cuev_event_close, |client, name, event| unsafe {
            sys::cuev_event_create(client, name, device.number(), &options.in_c(), event)
        })
        .map(Event::new)
    }

    /// Opens an event of either kind.
    pub fn open_event<'k>(&self, key: impl Into<Key<'k>>, timeout: impl Into<Option<Duration>>) -> Result<Event> {
        self.open(key.into(), timeout.into(), 0, sys::cuev_event_open, sys::cuev_event_close).map(Event::new)
    }

    /// The same, and counts as its recorder from now.
    pub fn open_event_to_record<'k>(
        &self,
        key: impl Into<Key<'k>>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Event> {
        self.open(key.into(), timeout.into(), sys::RECORDER, sys::cuev_event_open, sys::cuev_event_close)
            .map(Event::new)
    }
}

impl Event {
    fn new(owner: Owner) -> Self {
        Self(owner.abandoned_by(sys::cuev_event_abandon))
    }

    /// Makes a record that completes after the work now on the stream.
    ///
    /// It may wait for another recorder, and on [`Stream::THREAD`] for earlier records.
    #[inline]
    pub fn record(&self, stream: Stream<'_>, timeout: impl Into<Option<Duration>>) -> Result<Ticket> {
        ffi::output(|ticket| unsafe { sys::cuev_event_record(self.0.handle, stream.raw, nanoseconds(timeout), ticket) })
            .map(Ticket)
    }

    /// Makes later work on the stream wait for the ticket. The thread waits only until it has been recorded.
    #[inline]
    pub fn block(&self, stream: Stream<'_>, ticket: Ticket, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_event_block(self.0.handle, stream.raw, ticket.0, nanoseconds(timeout)) })
    }

    /// Makes this thread wait until the ticket has completed.
    #[inline]
    pub fn synchronize(&self, ticket: Ticket, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_event_synchronize(self.0.handle, ticket.0, nanoseconds(timeout)) })
    }

    /// Whether the ticket has completed. It fails as a wait would if it never can.
    #[inline]
    pub fn query(&self, ticket: Ticket) -> Result<bool> {
        ffi::output(|done| unsafe { sys::cuev_event_query(self.0.handle, ticket.0, done) }).map(|done| done != 0)
    }

    /// Waits for a ticket above `after`, and gives the newest that has completed.
    pub fn wait_next(&self, after: Ticket, timeout: impl Into<Option<Duration>>) -> Result<Ticket> {
        ffi::output(|ticket| unsafe { sys::cuev_event_wait_next(self.0.handle, after.0, nanoseconds(timeout), ticket) })
            .map(Ticket)
    }

    /// The newest ticket that has been recorded, and the newest that has completed.
    pub fn tickets(&self) -> Result<(Ticket, Ticket)> {
        let (mut issued, mut completed) = (0, 0);
        check(unsafe { sys::cuev_event_tickets(self.0.handle, &mut issued, &mut completed) })?;
        Ok((Ticket(issued), Ticket(completed)))
    }

    /// The milliseconds from a completed record of this event to one of `other`, which may be the same.
    pub fn elapsed_ms(&self, start: Ticket, other: &Self, end: Ticket) -> Result<f64> {
        ffi::output(|time| unsafe { sys::cuev_event_elapsed(self.0.handle, start.0, other.0.handle, end.0, time) })
    }

    /// Stands for `synchronize`.
    pub fn pollable(&self, ticket: Ticket) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_event_pollable(self.0.handle, ticket.0, pollable) })
    }

    /// The raw handle of an interprocess event. Records made through it get no ticket and no promise.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        IpcHandle::read(|handle| unsafe { sys::cuev_event_ipc_handle(self.0.handle, handle) })
    }

    /// The name that it was created with.
    pub fn name(&self) -> Result<String> {
        self.0.name(sys::cuev_event_name)
    }

    /// A token for another process to open.
    pub fn share(&self) -> Result<Token> {
        self.0.share(sys::cuev_event_share)
    }

    /// Closes it so that waiters get `PeerLost` with that cause, and not `Closed`.
    pub fn abandon(mut self, cause: &str) {
        self.0.abandon(cause);
    }
}
