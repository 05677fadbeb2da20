//! Makes GPU work in one process wait for work in another. `docs/rust.md` is the guide.
//!
//! ```no_run
//! use cuev::{ChannelOptions, Client, Device, Stream};
//!
//! # fn main() -> cuev::Result<()> {
//! let channel = Client::connect()?.create_channel("job42/text", 4096, Device::Host, ChannelOptions::default())?;
//! let producer = channel.producer()?;
//! let mut slot = producer.acquire(Stream::THREAD, None)?;
//! slot.bytes_mut()?[..5].copy_from_slice(b"hello");
//! slot.publish(Stream::THREAD, 5, b"")?;
//! producer.wait_for_delivery(None)?;
//! # Ok(())
//! # }
//! ```
//!
//! A timeout is a `Duration`, or `None` to wait for ever.

// Every `unsafe` block here is one call of the C API. That checks its handles, so the call is sound if its pointers
// are, and those come from references that outlive it. Comments mark the blocks that depend on more.

#![warn(missing_docs, missing_debug_implementations)]
#![deny(unsafe_op_in_unsafe_fn)]

mod buffer;
mod channel;
mod client;
mod error;
mod event;
mod ffi;
mod local_event;
mod memory;
mod pollable;
mod queue;
mod stream;
mod sys;

pub use buffer::{Buffer, BufferOptions};
pub use channel::{Channel, ChannelOptions, Consumer, Message, Producer, Slot};
pub use client::{Client, Key, Token};
pub use error::{Error, Result};
pub use event::{Event, EventOptions, Ticket};
pub use local_event::{IpcHandle, LocalEvent, LocalEventOptions};
pub use memory::{Device, Memory};
pub use pollable::Pollable;
pub use queue::{Item, Queue, QueueOptions};
pub use stream::Stream;

/// The version of the library that is loaded.
pub fn version() -> String {
    unsafe { ffi::text_at(sys::cuev_version()) }
}

/// Call it just before `_exit`, which otherwise counts as dying. A normal exit needs no call.
pub fn prepare_for_exit() {
    unsafe { sys::cuev_prepare_for_exit() }
}
