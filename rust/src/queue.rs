use std::cell::Cell;
use std::marker::PhantomData;
use std::mem;
use std::os::raw::c_void;
use std::time::Duration;

use crate::error::{check, Result};
use crate::ffi::{self, nanoseconds, Owner};
use crate::{sys, Client, Key, Memory, Pollable, Stream, Token};

/// Options of a [`Queue`].
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueOptions {
    /// How many items it may hold. 0 means any number.
    pub max_items: usize,
    /// How much shared memory it may have. With neither limit, that is 8 GiB.
    pub max_bytes: usize,
    /// Order GPU data with CUDA's interprocess events, and not counters.
    pub ipc: bool,
}

/// Carries items of any size between any number of processes. Dropping it closes it, or in a panic abandons it.
#[derive(Debug)]
pub struct Queue(Owner);

impl Client {
    /// Creates a queue, or opens the one that has the name.
    pub fn create_queue<'n>(&self, name: impl Into<Option<&'n str>>, options: QueueOptions) -> Result<Queue> {
        let options = sys::QueueOptions {
            size: mem::size_of::<sys::QueueOptions>(),
            flags: ffi::flags(&[(options.ipc, sys::IPC)]),
            max_items: options.max_items,
            max_bytes: options.max_bytes,
        };
        self.create(name.into(), sys::cuev_queue_close, |client, name, queue| unsafe {
            sys::cuev_queue_create(client, name, &options, queue)
        })
        .map(Queue::new)
    }

    /// Opens a queue.
    pub fn open_queue<'k>(&self, key: impl Into<Key<'k>>, timeout: impl Into<Option<Duration>>) -> Result<Queue> {
        self.open(key.into(), timeout.into(), 0, sys::cuev_queue_open, sys::cuev_queue_close).map(Queue::new)
    }
}

impl Queue {
    fn new(owner: Owner) -> Self {
        Self(owner.abandoned_by(sys::cuev_queue_abandon))
    }

    /// Copies the bytes in as one item, and waits while the queue is full.
    pub fn put(&self, bytes: &[u8], timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.put_parts(&[bytes.into()], Stream::THREAD, timeout)
    }

    /// The same with several parts. Those on a GPU are copied on the stream, and the thread does not wait for that.
    pub fn put_parts(
        &self,
        parts: &[Memory<'_>],
        stream: Stream<'_>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        check(unsafe {
            sys::cuev_queue_put(self.0.handle, parts.as_ptr().cast(), parts.len(), stream.raw, nanoseconds(timeout))
        })
    }

    /// Takes the next item.
    pub fn get(&self, timeout: impl Into<Option<Duration>>) -> Result<Item> {
        Owner::open(sys::cuev_item_close, |item| unsafe {
            sys::cuev_queue_get(self.0.handle, nanoseconds(timeout), item)
        })
        .map(|owner| Item(owner, PhantomData))
    }

    /// The same, but None once the queue is empty and every producer has finished.
    pub fn next(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Item>> {
        let next = Owner::open_next(sys::cuev_item_close, |item| unsafe {
            sys::cuev_queue_next(self.0.handle, nanoseconds(timeout), item)
        })?;
        Ok(next.map(|owner| Item(owner, PhantomData)))
    }

    /// Says that this holder has no more to put.
    pub fn finish(&self) -> Result<()> {
        check(unsafe { sys::cuev_queue_finish(self.0.handle) })
    }

    /// Waits until the GPU data of all that this holder has put is in the queue.
    pub fn flush(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        check(unsafe { sys::cuev_queue_flush(self.0.handle, nanoseconds(timeout)) })
    }

    /// How many items have been put and not taken.
    pub fn size(&self) -> Result<usize> {
        ffi::output(|items| unsafe { sys::cuev_queue_size(self.0.handle, items) })
    }

    /// Stands for `get`.
    pub fn get_pollable(&self) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_queue_get_pollable(self.0.handle, pollable) })
    }

    /// Stands for `next`.
    pub fn next_pollable(&self) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_queue_next_pollable(self.0.handle, pollable) })
    }

    /// Stands for `put`.
    pub fn put_pollable(&self) -> Result<Pollable> {
        Pollable::open(|pollable| unsafe { sys::cuev_queue_put_pollable(self.0.handle, pollable) })
    }

    /// The name that it was created with.
    pub fn name(&self) -> Result<String> {
        self.0.name(sys::cuev_queue_name)
    }

    /// A token for another process to open.
    pub fn share(&self) -> Result<Token> {
        self.0.share(sys::cuev_queue_share)
    }

    /// Closes it so that to the others it is a death, with that cause.
    pub fn abandon(mut self, cause: &str) {
        self.0.abandon(cause);
    }
}

/// An item that has been taken from a queue. Its data is complete, and dropping it gives the memory back.
///
/// It can move to another thread, but two cannot share it:
///
/// ```compile_fail,E0277
/// fn share(item: &'static cuev::Item) {
///     std::thread::spawn(move || item.parts());
/// }
/// ```
#[derive(Debug)]
pub struct Item(Owner, PhantomData<Cell<()>>);

impl Item {
    /// How many parts were put.
    pub fn parts(&self) -> Result<usize> {
        ffi::output(|count| unsafe { sys::cuev_item_parts(self.0.handle, count) })
    }

    /// Where a part is. If a stream reads it there, end with [`Item::release`].
    pub fn memory(&self, part: usize) -> Result<Memory<'_>> {
        Memory::read(|bytes| unsafe { sys::cuev_item_part(self.0.handle, part, bytes) })
    }

    /// The bytes of a part on the host.
    pub fn bytes(&self, part: usize) -> Result<&[u8]> {
        // The producer does not reuse them before the release, which takes `self`.
        unsafe { self.memory(part)?.as_slice() }
    }

    /// A copy of a part, wherever it is. For one on a GPU, the thread waits for the stream.
    pub fn to_vec(&self, part: usize, stream: Stream<'_>) -> Result<Vec<u8>> {
        let mut copy = vec![0; self.memory(part)?.len()];
        check(unsafe {
            sys::cuev_item_copy(self.0.handle, part, copy.as_mut_ptr().cast(), copy.len(), 0, stream.raw)
        })?;
        Ok(copy)
    }

    /// Queues a copy of a part onto a GPU. The item may be dropped at once.
    ///
    /// # Safety
    /// `capacity` bytes at `address` must be GPU memory that the stream may write to.
    pub unsafe fn copy_to_gpu(&self, part: usize, address: u64, capacity: usize, stream: Stream<'_>) -> Result<()> {
        check(unsafe { sys::cuev_item_copy(self.0.handle, part, address as *mut c_void, capacity, 1, stream.raw) })
    }

    /// Gives the memory back once the work now on the stream is done.
    pub fn release(self, stream: Stream<'_>) -> Result<()> {
        self.0.close_with(|item| unsafe { sys::cuev_item_release(item, stream.raw) })
    }
}
