use std::os::raw::c_char;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;
use std::{mem, ptr};

use crate::error::{check, Result};
use crate::ffi::{self, Owner};
use crate::sys::{self, Handle, Status};

/// Stands for one object, whatever becomes of its name. Send its text to another process.
///
/// It keeps the object until it is first opened, or for 10 minutes.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Token(pub String);

/// What to open. A `&str` and a `&Token` convert to it.
#[derive(Clone, Copy, Debug)]
pub enum Key<'k> {
    /// The open waits for the name to appear.
    Name(&'k str),
    /// The open fails at once if the object has gone.
    Token(&'k Token),
}

impl<'k> From<&'k str> for Key<'k> {
    fn from(name: &'k str) -> Self {
        Self::Name(name)
    }
}

impl<'k> From<&'k String> for Key<'k> {
    fn from(name: &'k String) -> Self {
        Self::Name(name)
    }
}

impl<'k> From<&'k Token> for Key<'k> {
    fn from(token: &'k Token) -> Self {
        Self::Token(token)
    }
}

/// Creates and opens shared objects, which do not need it to stay alive.
///
/// A create takes a name, or `None` to have one made up.
#[derive(Debug)]
pub struct Client(Owner);

type Open = unsafe extern "C" fn(Handle, *const c_char, i64, *const sys::Options, *mut Handle) -> Status;

impl Client {
    /// Connects to the user's daemon, and starts one if nobody listens.
    pub fn connect() -> Result<Self> {
        Self::connect_to("")
    }

    /// The same, on another socket.
    pub fn connect_to(socket: impl AsRef<Path>) -> Result<Self> {
        let socket = ffi::c_text(socket.as_ref().as_os_str().as_bytes())?;
        let options =
            sys::ConnectOptions { size: mem::size_of::<sys::ConnectOptions>(), socket: socket.as_ptr(), timeout: 0 };
        Owner::open(sys::cuev_client_close, |client| unsafe { sys::cuev_connect(&options, client) }).map(Self)
    }

    /// Frees a name, and ends `keep`. Processes that hold the object carry on with it.
    pub fn remove(&self, name: &str) -> Result<()> {
        check(unsafe { sys::cuev_remove(self.0.handle, ffi::c_text(name)?.as_ptr()) })
    }

    pub(crate) fn create(
        &self,
        name: Option<&str>,
        close: ffi::Close,
        call: impl FnOnce(Handle, *const c_char, *mut Handle) -> Status,
    ) -> Result<Owner> {
        let name = name.map(ffi::c_text).transpose()?;
        Owner::open(close, |object| {
            call(self.0.handle, name.as_ref().map_or(ptr::null(), |name| name.as_ptr()), object)
        })
    }

    pub(crate) fn open(
        &self,
        key: Key<'_>,
        timeout: Option<Duration>,
        flags: u64,
        open: Open,
        close: ffi::Close,
    ) -> Result<Owner> {
        let (text, is_token) = match key {
            Key::Name(name) => (ffi::c_text(name)?, false),
            Key::Token(token) => (ffi::c_text(token.0.as_str())?, true),
        };
        let options = ffi::options(&[(is_token, sys::BY_TOKEN), (true, flags)]);
        Owner::open(close, |object| unsafe {
            open(self.0.handle, text.as_ptr(), ffi::nanoseconds(timeout), &options, object)
        })
    }
}
