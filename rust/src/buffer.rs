use std::time::Duration;

use crate::error::{check, Result};
use crate::ffi::{self, Owner};
use crate::{sys, Client, Device, Key, Memory, Token};

/// Options of a new [`Buffer`].
#[derive(Clone, Copy, Debug, Default)]
pub struct BufferOptions {
    /// Keep the buffer and its name until [`Client::remove`].
    pub keep: bool,
    /// If a like buffer has the name, open it.
    pub exist_ok: bool,
}

/// Memory that several processes hold. Any of them may write to it at any time, so it gives no slice.
#[derive(Debug)]
pub struct Buffer(Owner);

impl Client {
    /// Creates a zeroed buffer.
    pub fn create_buffer<'n>(
        &self,
        name: impl Into<Option<&'n str>>,
        bytes: usize,
        device: Device,
        options: BufferOptions,
    ) -> Result<Buffer> {
        let options = ffi::options(&[(options.keep, sys::KEEP), (options.exist_ok, sys::EXIST_OK)]);
        self.create(name.into(), sys::cuev_buffer_close, |client, name, buffer| unsafe {
            sys::cuev_buffer_create(client, name, bytes, device.number(), &options, buffer)
        })
        .map(Buffer)
    }

    /// Opens a buffer.
    pub fn open_buffer<'k>(&self, key: impl Into<Key<'k>>, timeout: impl Into<Option<Duration>>) -> Result<Buffer> {
        self.open(key.into(), timeout.into(), 0, sys::cuev_buffer_open, sys::cuev_buffer_close).map(Buffer)
    }
}

impl Buffer {
    /// Where it is. For a GPU buffer this starts CUDA.
    pub fn memory(&self) -> Result<Memory<'_>> {
        Memory::writable(&self.0, sys::cuev_buffer_data)
    }

    /// Registers a host buffer with CUDA, for fast copies.
    pub fn pin(&self) -> Result<()> {
        check(unsafe { sys::cuev_buffer_pin(self.0.handle) })
    }

    /// The name that it was created with.
    pub fn name(&self) -> Result<String> {
        self.0.name(sys::cuev_buffer_name)
    }

    /// A token for another process to open.
    pub fn share(&self) -> Result<Token> {
        self.0.share(sys::cuev_buffer_share)
    }
}
