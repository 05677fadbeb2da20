use std::time::Duration;
use std::{mem, slice};

use crate::error::{check, Error, Result};
use crate::ffi::{self, nanoseconds, Owner};
use crate::{sys, Client, Device, Key, Memory, Pollable, Stream, Ticket, Token};

/// Options of a new [`Channel`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ChannelOptions {
    /// How many messages can be under way. 0 means 4.
    pub slots: usize,
    /// The most metadata that one message can carry. 0 means 1,024.
    pub metadata_bytes: usize,
    /// Use CUDA's interprocess events, and not counters.
    pub ipc: bool,
    /// Consumers get the newest message, and not every one.
    pub newest_only: bool,
    /// It stays, with its messages, until [`Client::remove`].
    pub keep: bool,
}

/// A ring of slots with one producer, each of whose consumers gets every message.
#[derive(Debug)]
pub struct Channel(Owner);

impl Client {
    /// Creates a channel.
    pub fn create_channel<'n>(
        &self,
        name: impl Into<Option<&'n str>>,
        slot_bytes: usize,
        device: Device,
        options: ChannelOptions,
    ) -> Result<Channel> {
        let options = sys::ChannelOptions {
            size: mem::size_of::<sys::ChannelOptions>(),
            flags: ffi::flags(&[
                (options.ipc, sys::IPC),
                (options.newest_only, sys::NEWEST_ONLY),
                (options.keep, sys::KEEP),
            ]),
            slots: options.slots,
            metadata_bytes: options.metadata_bytes,
        };
        self.create(name.into(), sys::cuev_channel_close, |client, name, channel| unsafe {
            sys::cuev_channel_create(client, name, slot_bytes, device.number(), &options, channel)
        })
        .map(Channel)
    }

    /// Opens a channel.
    pub fn open_channel<'k>(&self, key: impl Into<Key<'k>>, timeout: impl Into<Option<Duration>>) -> Result<Channel> {
        self.open(key.into(), timeout.into(), 0, sys::cuev_channel_open, sys::cuev_channel_close).map(Channel)
    }
}

impl Channel {
    /// Becomes its only producer.
    pub fn producer(&self) -> Result<Producer> {
        Owner::open(sys::cuev_producer_close, |producer| unsafe { sys::cuev_channel_producer(self.0.handle, producer) })
            .map(|owner| Producer(owner.abandoned_by(sys::cuev_producer_abandon)))
    }

    /// Joins as a consumer.
    pub fn consumer(&self) -> Result<Consumer> {
        Owner::open(sys::cuev_consumer_close, |consumer| unsafe { sys::cuev_channel_consumer(self.0.handle, consumer) })
            .map(Consumer)
    }

    /// Registers a host channel's slots with CUDA. Call it before streams copy to or from them.
    pub fn pin(&self) -> Result<()> {
        check(unsafe { sys::cuev_channel_pin(self.0.handle) })
    }

    /// The name that it was created with.
    pub fn name(&self) -> Result<String> {
        self.0.name(sys::cuev_channel_name)
    }

    /// A token for another process to open.
    pub fn share(&self) -> Result<Token> {
        self.0.share(sys::cuev_channel_share)
    }
}

/// The sending end. Dropping it ends the stream, or in a panic abandons it.
#[derive(Debug)]
pub struct Producer(Owner);

impl Producer {
    /// Takes the next slot, for the stream or the thread to fill.
    pub fn acquire<'s>(&'s self, stream: Stream<'s>, timeout: impl Into<Option<Duration>>) -> Result<Slot<'s>> {
        Owner::open(sys::cuev_slot_close, |slot| unsafe {
            sys::cuev_producer_acquire(self.0.handle, stream.raw, nanoseconds(timeout), slot)
        })
        .map(|owner| Slot { owner, stream: HeldStream(stream) })
    }

    /// Waits until the channel has at least that many consumers.
    pub fn wait_for_consumers(&self, count: usize, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_producer_wait_for_consumers(self.0.handle, count, nanoseconds(timeout)) })
    }

    /// Waits until every consumer, and at least one, has received all that has been published.
    pub fn wait_for_delivery(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_producer_wait_for_delivery(self.0.handle, nanoseconds(timeout)) })
    }

    /// Stands for `acquire` on that stream.
    pub fn pollable(&self, stream: Stream<'_>) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_producer_pollable(self.0.handle, stream.raw, pollable) })
    }

    /// Closes it so that consumers get `PeerLost` with that cause, after what was published.
    pub fn abandon(mut self, cause: &str) {
        self.0.abandon(cause);
    }
}

/// A producer's turn to fill one slot. Dropping it gives the slot up unpublished.
///
/// Its bytes cannot be used once it is published:
///
/// ```compile_fail,E0505
/// fn fill(mut slot: cuev::Slot) {
///     let bytes = slot.bytes_mut().unwrap();
///     slot.publish(cuev::Stream::THREAD, 1, b"").unwrap();
///     bytes[0] = 1;
/// }
/// ```
#[derive(Debug)]
pub struct Slot<'s> {
    owner: Owner,
    stream: HeldStream<'s>,
}

/// Its `Drop` makes the compiler keep the stream alive until the slot or the message has been dropped.
#[derive(Debug)]
struct HeldStream<'s>(Stream<'s>);

impl Drop for HeldStream<'_> {
    fn drop(&mut self) {}
}

impl HeldStream<'_> {
    fn require_thread(&self) -> Result<()> {
        if self.0 == Stream::THREAD {
            return Ok(());
        }
        Err(Error::InvalidArgument(
            "only the stream has waited for these bytes; pass Stream::THREAD to get a slice".into(),
        ))
    }
}

impl Slot<'_> {
    /// Where it is, for work on the stream that acquired it.
    pub fn memory(&self) -> Result<Memory<'_>> {
        Memory::writable(&self.owner, sys::cuev_slot_data)
    }

    /// The bytes of a host slot that was acquired with [`Stream::THREAD`].
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.stream.require_thread()?;
        let memory = self.memory()?;
        // Every consumer has finished with the slot, and none gets it before `publish`, which takes `self`.
        Ok(unsafe { slice::from_raw_parts_mut(memory.on_host()?, memory.len()) })
    }

    /// Sends the first `bytes` once the work now on the stream is done, with a copy of `metadata`.
    pub fn publish(self, stream: Stream<'_>, bytes: usize, metadata: &[u8]) -> Result<()> {
        self.owner.close_with(|slot| unsafe {
            sys::cuev_slot_publish(slot, stream.raw, bytes, metadata.as_ptr().cast(), metadata.len())
        })
    }
}

/// A receiving end.
#[derive(Debug)]
pub struct Consumer(Owner);

impl Consumer {
    /// Takes the next message, for the stream or the thread to read. None once the producer has closed the channel.
    pub fn receive<'s>(
        &'s self,
        stream: Stream<'s>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<Message<'s>>> {
        let next = Owner::open_next(sys::cuev_message_close, |message| unsafe {
            sys::cuev_consumer_receive(self.0.handle, stream.raw, nanoseconds(timeout), message)
        })?;
        Ok(next.map(|owner| Message { owner, stream: HeldStream(stream) }))
    }

    /// Waits until a message's data is complete. It gives `PeerLost` if that never will be.
    pub fn synchronize(&self, ticket: Ticket, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_consumer_synchronize(self.0.handle, ticket.0, nanoseconds(timeout)) })
    }

    /// Stands for `receive` on that stream.
    pub fn pollable(&self, stream: Stream<'_>) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_consumer_pollable(self.0.handle, stream.raw, pollable) })
    }
}

/// A message that a consumer holds. Dropping it releases it on the stream that received it.
///
/// Its bytes cannot be used once it is released:
///
/// ```compile_fail,E0505
/// fn read(message: cuev::Message) -> u8 {
///     let bytes = message.bytes().unwrap();
///     drop(message);
///     bytes[0]
/// }
/// ```
///
/// Nor can its stream go first:
///
/// ```compile_fail,E0505
/// fn receive(consumer: &cuev::Consumer, raw: *mut (), owner: Box<u8>) {
///     let _message = consumer.receive(unsafe { cuev::Stream::from_raw(raw, &owner) }, None).unwrap().unwrap();
///     drop(owner);
/// }
/// ```
#[derive(Debug)]
pub struct Message<'s> {
    owner: Owner,
    stream: HeldStream<'s>,
}

impl Message<'_> {
    /// Where it is, for work on the stream that received it.
    pub fn memory(&self) -> Result<Memory<'_>> {
        Memory::read(|bytes| unsafe { sys::cuev_message_data(self.owner.handle, bytes) })
    }

    /// The bytes of a host message that was received with [`Stream::THREAD`].
    pub fn bytes(&self) -> Result<&[u8]> {
        self.stream.require_thread()?;
        // They are complete, and the producer does not get the slot before the release, which takes `self`.
        unsafe { self.memory()?.as_slice() }
    }

    /// What was published with it.
    pub fn metadata(&self) -> Result<&[u8]> {
        // As in `bytes`, but the producer's thread wrote this before it published.
        unsafe { Memory::read(|bytes| sys::cuev_message_metadata(self.owner.handle, bytes))?.as_slice() }
    }

    /// Its number in the channel.
    pub fn ticket(&self) -> Result<Ticket> {
        ffi::output(|ticket| unsafe { sys::cuev_message_ticket(self.owner.handle, ticket) }).map(Ticket)
    }

    /// Gives the slot back once the work now on that stream is done.
    pub fn release(self, stream: Stream<'_>) -> Result<()> {
        self.owner.close_with(|message| unsafe { sys::cuev_message_release(message, stream.raw) })
    }
}
