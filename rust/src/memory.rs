use std::marker::PhantomData;
use std::os::raw::{c_int, c_void};
use std::{ptr, slice};

use crate::error::{check, Error, Result};
use crate::{ffi, sys};

/// Where memory is to be.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Device {
    /// In the host's memory.
    Host,
    /// On the GPU that this process's CUDA gives that number.
    Gpu(u16),
}

impl Device {
    /// How many GPUs this process can see. It does not start CUDA.
    pub fn count() -> Result<usize> {
        ffi::output(|count| unsafe { sys::cuev_device_count(count) }).map(|count: c_int| count as usize)
    }

    pub(crate) fn number(self) -> c_int {
        match self {
            Self::Host => sys::HOST,
            Self::Gpu(ordinal) => ordinal.into(),
        }
    }
}

/// Bytes on the host or a GPU, which last for `'m`. Give the address to a kernel or a copy.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Memory<'m> {
    bytes: sys::Bytes,
    owner: PhantomData<&'m [u8]>,
}

impl<'m> Memory<'m> {
    /// Describes GPU memory of your own, to put it into a queue.
    ///
    /// # Safety
    /// It must be `len` bytes on a GPU, which exist for as long as `owner` is borrowed and streams use them.
    pub unsafe fn on_gpu(address: u64, len: usize, _owner: &'m impl ?Sized) -> Self {
        Self { bytes: sys::Bytes { data: address as *const c_void, size: len, on_gpu: 1 }, owner: PhantomData }
    }

    /// The address, as a `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.bytes.data as u64
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.bytes.size
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is on a GPU.
    pub fn is_on_gpu(&self) -> bool {
        self.bytes.on_gpu != 0
    }

    /// For a call that describes bytes. The caller ties the result to their owner.
    pub(crate) fn read(call: impl FnOnce(&mut sys::Bytes) -> sys::Status) -> Result<Self> {
        let mut bytes = sys::Bytes { data: ptr::null(), size: 0, on_gpu: 0 };
        check(call(&mut bytes)).map(|()| Self { bytes, owner: PhantomData })
    }

    /// The same, for `cuev_buffer_data` and `cuev_slot_data`.
    pub(crate) fn writable(owner: &'m ffi::Owner, get: GetData) -> Result<Self> {
        Self::read(|bytes| unsafe {
            get(owner.handle, ptr::addr_of_mut!(bytes.data).cast(), &mut bytes.size, &mut bytes.on_gpu)
        })
    }

    pub(crate) fn on_host(&self) -> Result<*mut u8> {
        if self.is_on_gpu() {
            return Err(Error::InvalidArgument("these bytes are on a GPU; give their address to a stream".into()));
        }
        Ok(if self.is_empty() { ptr::NonNull::dangling().as_ptr() } else { self.bytes.data as *mut u8 })
    }

    /// # Safety
    /// Nobody may write to it during `'m`.
    pub(crate) unsafe fn as_slice(&self) -> Result<&'m [u8]> {
        Ok(unsafe { slice::from_raw_parts(self.on_host()?, self.len()) })
    }
}

type GetData = unsafe extern "C" fn(sys::Handle, *mut *mut c_void, *mut usize, *mut c_int) -> sys::Status;

impl<'m> From<&'m [u8]> for Memory<'m> {
    fn from(slice: &'m [u8]) -> Self {
        Self { bytes: sys::Bytes { data: slice.as_ptr().cast(), size: slice.len(), on_gpu: 0 }, owner: PhantomData }
    }
}
