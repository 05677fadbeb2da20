//! What every wrapper of a C call needs.

use std::ffi::{CStr, CString};
use std::os::raw::c_char;
use std::time::Duration;
use std::{mem, ptr};

use crate::error::{check, Error, Result, END_OF_STREAM};
use crate::sys::{self, Handle, Status};
use crate::Token;

pub type Close = unsafe extern "C" fn(Handle) -> Status;
pub type Abandon = unsafe extern "C" fn(Handle, *const c_char) -> Status;

/// Closes its handle when it is dropped.
#[derive(Debug)]
pub struct Owner {
    pub handle: Handle,
    close: Close,
    abandon: Option<Abandon>,
}

impl Owner {
    pub fn open(close: Close, call: impl FnOnce(*mut Handle) -> Status) -> Result<Self> {
        Ok(Self { handle: output(call)?, close, abandon: None })
    }

    /// None at the end of the stream.
    pub fn open_next(close: Close, call: impl FnOnce(*mut Handle) -> Status) -> Result<Option<Self>> {
        let mut handle = 0;
        match call(&mut handle) {
            END_OF_STREAM => Ok(None),
            status => check(status).map(|()| Some(Self { handle, close, abandon: None })),
        }
    }

    /// Other processes must not take a panic for a clean end.
    pub fn abandoned_by(mut self, abandon: Abandon) -> Self {
        self.abandon = Some(abandon);
        self
    }

    pub fn abandon(&mut self, cause: &str) {
        let cause = CString::new(cause.replace('\0', " ")).unwrap_or_default();
        if let Some(abandon) = self.abandon.take() {
            unsafe { abandon(mem::take(&mut self.handle), cause.as_ptr()) };
        }
    }

    /// For a call that closes the handle if it succeeds.
    pub fn close_with(mut self, call: impl FnOnce(Handle) -> Status) -> Result<()> {
        check(call(self.handle))?;
        self.handle = 0;
        Ok(())
    }

    pub fn name(&self, get: unsafe extern "C" fn(Handle, *mut *const c_char) -> Status) -> Result<String> {
        let mut name = ptr::null();
        check(unsafe { get(self.handle, &mut name) })?;
        Ok(unsafe { text_at(name) })
    }

    pub fn share(&self, share: unsafe extern "C" fn(Handle, *mut c_char, usize) -> Status) -> Result<Token> {
        let mut token = [0; sys::TOKEN_BYTES];
        check(unsafe { share(self.handle, token.as_mut_ptr(), token.len()) })?;
        Ok(Token(unsafe { text_at(token.as_ptr()) }))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abandon("a panic");
        }
        unsafe { (self.close)(self.handle) };
    }
}

/// For a call that writes one result.
#[inline]
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    let mut result = T::default();
    check(call(&mut result)).map(|()| result)
}

#[inline]
pub fn nanoseconds(timeout: impl Into<Option<Duration>>) -> i64 {
    timeout.into().and_then(|length| length.as_nanos().try_into().ok()).unwrap_or(i64::MAX)
}

pub fn c_text(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| Error::InvalidArgument("a name, a token or a path has a NUL in it".into()))
}

/// # Safety
/// It must point to a C string.
pub unsafe fn text_at(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

pub fn flags(choices: &[(bool, u64)]) -> u64 {
    choices.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum()
}

pub fn options(choices: &[(bool, u64)]) -> sys::Options {
    sys::Options { size: mem::size_of::<sys::Options>(), flags: flags(choices) }
}
