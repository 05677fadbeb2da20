use std::marker::PhantomData;
use std::ptr;

use crate::sys;

/// A CUDA stream that lives for `'s`, or the calling thread.
///
/// What a default stream stands for depends on the thread, so a stream stays on its own, with whatever holds one:
///
/// ```compile_fail,E0277
/// fn send(message: cuev::Message<'static>) {
///     std::thread::spawn(move || drop(message));
/// }
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Stream<'s> {
    pub(crate) raw: sys::RawStream,
    owner: PhantomData<&'s ()>,
}

impl<'s> Stream<'s> {
    /// In place of a stream: the calling thread does the work, and the waiting.
    pub const THREAD: Stream<'static> = Stream { raw: sys::THREAD, owner: PhantomData };

    /// The legacy default stream of the thread's current context, which your CUDA crate sets.
    pub const DEFAULT: Stream<'static> = Stream { raw: ptr::null_mut(), owner: PhantomData };

    /// Takes a `CUstream` or a `cudaStream_t` of any crate. The result cannot outlive `owner`.
    ///
    /// # Safety
    /// `raw` must be a stream that exists for as long as `owner` is borrowed.
    pub unsafe fn from_raw<T>(raw: *mut T, _owner: &'s impl ?Sized) -> Self {
        Self { raw: raw.cast(), owner: PhantomData }
    }
}
