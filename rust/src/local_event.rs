use std::time::Duration;

use crate::error::{check, Result};
use crate::ffi::{self, Owner};
use crate::{sys, Device, Stream};

/// The bytes of a `cudaIpcEventHandle_t`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    pub(crate) fn read(call: impl FnOnce(*mut [u8; 64]) -> sys::Status) -> Result<Self> {
        let mut bytes = [0; 64];
        check(call(&mut bytes)).map(|()| Self(bytes))
    }
}

/// Options of a [`LocalEvent`].
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalEventOptions {
    /// Allow [`LocalEvent::elapsed_ms`].
    pub timing: bool,
    /// A waiting thread sleeps instead of spinning.
    pub blocking: bool,
    /// Allow [`LocalEvent::ipc_handle`]. It cannot go with `timing`.
    pub interprocess: bool,
}

/// A plain CUDA event, which needs no daemon. It belongs to the context of its first record.
#[derive(Debug)]
pub struct LocalEvent(Owner);

impl LocalEvent {
    /// It does not start CUDA.
    pub fn new(options: LocalEventOptions) -> Result<Self> {
        let options = ffi::options(&[
            (options.timing, sys::TIMING),
            (options.blocking, sys::BLOCKING_SYNC),
            (options.interprocess, sys::IPC),
        ]);
        Owner::open(sys::cuev_local_event_close, |event| unsafe { sys::cuev_local_event_create(&options, event) })
            .map(Self)
    }

    /// Opens another process's event.
    ///
    /// # Safety
    /// The driver trusts the handle, which must be that of an event that outlives the result.
    pub unsafe fn from_ipc_handle(device: Device, handle: &IpcHandle) -> Result<Self> {
        Owner::open(sys::cuev_local_event_close, |event| unsafe {
            sys::cuev_local_event_open(device.number(), &handle.0, event)
        })
        .map(Self)
    }

    /// Makes the event stand for the work now on the stream.
    pub fn record(&self, stream: Stream<'_>) -> Result<()> {
        check(unsafe { sys::cuev_local_event_record(self.0.handle, stream.raw) })
    }

    /// Makes later work on the stream wait for the latest record.
    pub fn block(&self, stream: Stream<'_>) -> Result<()> {
        check(unsafe { sys::cuev_local_event_block(self.0.handle, stream.raw) })
    }

    /// Makes this thread wait for the latest record.
    pub fn synchronize(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_local_event_synchronize(self.0.handle, ffi::nanoseconds(timeout)) })
    }

    /// Whether the latest record has completed.
    pub fn query(&self) -> Result<bool> {
        ffi::output(|done| unsafe { sys::cuev_local_event_query(self.0.handle, done) }).map(|done| done != 0)
    }

    /// The milliseconds from this event to `end`.
    pub fn elapsed_ms(&self, end: &Self) -> Result<f64> {
        ffi::output(|time| unsafe { sys::cuev_local_event_elapsed(self.0.handle, end.0.handle, time) })
    }

    /// The handle for other processes.
    pub fn ipc_handle(&self) -> Result<IpcHandle> {
        IpcHandle::read(|handle| unsafe { sys::cuev_local_event_ipc_handle(self.0.handle, handle) })
    }
}
