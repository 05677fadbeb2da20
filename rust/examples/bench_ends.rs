//! The calls of a round trip, for cuev-bench to time beside the same ones in C++.

use std::ffi::CStr;
use std::os::raw::{c_char, c_void};

use cuev::{Client, Event, Stream, Ticket};

/// # Safety
/// Both must be C strings.
#[no_mangle]
pub unsafe extern "C" fn open_event(socket: *const c_char, name: *const c_char) -> Box<Event> {
    let [socket, name] = [socket, name].map(|text| CStr::from_ptr(text).to_str().unwrap());
    Box::new(Client::connect_to(socket).unwrap().open_event(name, None).unwrap())
}

/// # Safety
/// `stream` must be a stream, or null for the thread.
#[no_mangle]
pub unsafe extern "C" fn record(event: &Event, stream: *mut c_void) {
    event.record(if stream.is_null() { Stream::THREAD } else { Stream::from_raw(stream, event) }, None).unwrap();
}

#[no_mangle]
pub extern "C" fn synchronize(event: &Event, ticket: u64) {
    event.synchronize(Ticket(ticket), None).unwrap();
}
