//! The declarations of `cuev.h`.

use std::os::raw::{c_char, c_int, c_void};

pub type Status = c_int;
pub type RawStream = *mut c_void;
/// The library gives out numbers, in the shape of pointers, and checks each one that it is given.
pub type Handle = usize;

pub const THREAD: RawStream = usize::MAX as RawStream;
pub const HOST: c_int = -1;
pub const TOKEN_BYTES: usize = 128;

pub const KEEP: u64 = 1 << 0;
pub const EXIST_OK: u64 = 1 << 1;
pub const RECORDER: u64 = 1 << 2;
pub const TIMING: u64 = 1 << 3;
pub const IPC: u64 = 1 << 4;
pub const NEWEST_ONLY: u64 = 1 << 5;
pub const BY_TOKEN: u64 = 1 << 6;
pub const BLOCKING_SYNC: u64 = 1 << 7;

#[repr(C)]
pub struct Options {
    pub size: usize,
    pub flags: u64,
}

#[repr(C)]
pub struct ConnectOptions {
    pub size: usize,
    pub socket: *const c_char,
    pub timeout: i64,
}

#[repr(C)]
pub struct ChannelOptions {
    pub size: usize,
    pub flags: u64,
    pub slots: usize,
    pub metadata_bytes: usize,
}

#[repr(C)]
pub struct QueueOptions {
    pub size: usize,
    pub flags: u64,
    pub max_items: usize,
    pub max_bytes: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub data: *const c_void,
    pub size: usize,
    pub on_gpu: c_int,
}

extern "C" {
    pub fn cuev_version() -> *const c_char;
    pub fn cuev_last_error() -> *const c_char;
    pub fn cuev_device_count(count: *mut c_int) -> Status;
    pub fn cuev_prepare_for_exit();
    pub fn cuev_connect(options: *const ConnectOptions, client: *mut Handle) -> Status;
    pub fn cuev_remove(client: Handle, name: *const c_char) -> Status;
    pub fn cuev_client_close(client: Handle) -> Status;
    pub fn cuev_counter_create(
        client: Handle,
        name: *const c_char,
        options: *const Options,
        event: *mut Handle,
    ) -> Status;
    pub fn cuev_event_create(
        client: Handle,
        name: *const c_char,
        device: c_int,
        options: *const Options,
        event: *mut Handle,
    ) -> Status;
    pub fn cuev_event_open(
        client: Handle,
        name: *const c_char,
        timeout: i64,
        options: *const Options,
        event: *mut Handle,
    ) -> Status;
    pub fn cuev_event_record(event: Handle, stream: RawStream, timeout: i64, ticket: *mut u64) -> Status;
    pub fn cuev_event_block(event: Handle, stream: RawStream, ticket: u64, timeout: i64) -> Status;
    pub fn cuev_event_synchronize(event: Handle, ticket: u64, timeout: i64) -> Status;
    pub fn cuev_event_query(event: Handle, ticket: u64, is_complete: *mut c_int) -> Status;
    pub fn cuev_event_wait_next(event: Handle, after: u64, timeout: i64, ticket: *mut u64) -> Status;
    pub fn cuev_event_tickets(event: Handle, issued: *mut u64, completed: *mut u64) -> Status;
    pub fn cuev_event_elapsed(
        start: Handle,
        start_ticket: u64,
        end: Handle,
        end_ticket: u64,
        milliseconds: *mut f64,
    ) -> Status;
    pub fn cuev_event_ipc_handle(event: Handle, handle: *mut [u8; 64]) -> Status;
    pub fn cuev_event_name(event: Handle, name: *mut *const c_char) -> Status;
    pub fn cuev_event_share(event: Handle, token: *mut c_char, capacity: usize) -> Status;
    pub fn cuev_event_close(event: Handle) -> Status;
    pub fn cuev_event_abandon(event: Handle, cause: *const c_char) -> Status;
    pub fn cuev_local_event_create(options: *const Options, event: *mut Handle) -> Status;
    pub fn cuev_local_event_open(device: c_int, handle: *const [u8; 64], event: *mut Handle) -> Status;
    pub fn cuev_local_event_record(event: Handle, stream: RawStream) -> Status;
    pub fn cuev_local_event_block(event: Handle, stream: RawStream) -> Status;
    pub fn cuev_local_event_synchronize(event: Handle, timeout: i64) -> Status;
    pub fn cuev_local_event_query(event: Handle, is_complete: *mut c_int) -> Status;
    pub fn cuev_local_event_elapsed(start: Handle, end: Handle, milliseconds: *mut f64) -> Status;
    pub fn cuev_local_event_ipc_handle(event: Handle, handle: *mut [u8; 64]) -> Status;
    pub fn cuev_local_event_close(event: Handle) -> Status;
    pub fn cuev_buffer_create(
        client: Handle,
        name: *const c_char,
        bytes: usize,
        device: c_int,
        options: *const Options,
        buffer: *mut Handle,
    ) -> Status;
    pub fn cuev_buffer_open(
        client: Handle,
        name: *const c_char,
        timeout: i64,
        options: *const Options,
        buffer: *mut Handle,
    ) -> Status;
    pub fn cuev_buffer_data(buffer: Handle, data: *mut *mut c_void, bytes: *mut usize, on_gpu: *mut c_int) -> Status;
    pub fn cuev_buffer_pin(buffer: Handle) -> Status;
    pub fn cuev_buffer_name(buffer: Handle, name: *mut *const c_char) -> Status;
    pub fn cuev_buffer_share(buffer: Handle, token: *mut c_char, capacity: usize) -> Status;
    pub fn cuev_buffer_close(buffer: Handle) -> Status;
    pub fn cuev_channel_create(
        client: Handle,
        name: *const c_char,
        slot_bytes: usize,
        device: c_int,
        options: *const ChannelOptions,
        channel: *mut Handle,
    ) -> Status;
    pub fn cuev_channel_open(
        client: Handle,
        name: *const c_char,
        timeout: i64,
        options: *const Options,
        channel: *mut Handle,
    ) -> Status;
    pub fn cuev_channel_pin(channel: Handle) -> Status;
    pub fn cuev_channel_name(channel: Handle, name: *mut *const c_char) -> Status;
    pub fn cuev_channel_share(channel: Handle, token: *mut c_char, capacity: usize) -> Status;
    pub fn cuev_channel_close(channel: Handle) -> Status;
    pub fn cuev_channel_producer(channel: Handle, producer: *mut Handle) -> Status;
    pub fn cuev_producer_acquire(producer: Handle, stream: RawStream, timeout: i64, slot: *mut Handle) -> Status;
    pub fn cuev_producer_wait_for_consumers(producer: Handle, count: usize, timeout: i64) -> Status;
    pub fn cuev_producer_wait_for_delivery(producer: Handle, timeout: i64) -> Status;
    pub fn cuev_producer_close(producer: Handle) -> Status;
    pub fn cuev_producer_abandon(producer: Handle, cause: *const c_char) -> Status;
    pub fn cuev_slot_data(slot: Handle, data: *mut *mut c_void, bytes: *mut usize, on_gpu: *mut c_int) -> Status;
    pub fn cuev_slot_publish(
        slot: Handle,
        stream: RawStream,
        bytes: usize,
        metadata: *const c_void,
        metadata_bytes: usize,
    ) -> Status;
    pub fn cuev_slot_close(slot: Handle) -> Status;
    pub fn cuev_channel_consumer(channel: Handle, consumer: *mut Handle) -> Status;
    pub fn cuev_consumer_receive(consumer: Handle, stream: RawStream, timeout: i64, message: *mut Handle) -> Status;
    pub fn cuev_consumer_synchronize(consumer: Handle, ticket: u64, timeout: i64) -> Status;
    pub fn cuev_consumer_close(consumer: Handle) -> Status;
    pub fn cuev_message_data(message: Handle, data: *mut Bytes) -> Status;
    pub fn cuev_message_metadata(message: Handle, metadata: *mut Bytes) -> Status;
    pub fn cuev_message_ticket(message: Handle, ticket: *mut u64) -> Status;
    pub fn cuev_message_release(message: Handle, stream: RawStream) -> Status;
    pub fn cuev_message_close(message: Handle) -> Status;
    pub fn cuev_queue_create(
        client: Handle,
        name: *const c_char,
        options: *const QueueOptions,
        queue: *mut Handle,
    ) -> Status;
    pub fn cuev_queue_open(
        client: Handle,
        name: *const c_char,
        timeout: i64,
        options: *const Options,
        queue: *mut Handle,
    ) -> Status;
    pub fn cuev_queue_put(queue: Handle, parts: *const Bytes, count: usize, stream: RawStream, timeout: i64) -> Status;
    pub fn cuev_queue_get(queue: Handle, timeout: i64, item: *mut Handle) -> Status;
    pub fn cuev_queue_next(queue: Handle, timeout: i64, item: *mut Handle) -> Status;
    pub fn cuev_queue_finish(queue: Handle) -> Status;
    pub fn cuev_queue_flush(queue: Handle, timeout: i64) -> Status;
    pub fn cuev_queue_size(queue: Handle, items: *mut usize) -> Status;
    pub fn cuev_queue_name(queue: Handle, name: *mut *const c_char) -> Status;
    pub fn cuev_queue_share(queue: Handle, token: *mut c_char, capacity: usize) -> Status;
    pub fn cuev_queue_close(queue: Handle) -> Status;
    pub fn cuev_queue_abandon(queue: Handle, cause: *const c_char) -> Status;
    pub fn cuev_item_parts(item: Handle, count: *mut usize) -> Status;
    pub fn cuev_item_part(item: Handle, index: usize, part: *mut Bytes) -> Status;
    pub fn cuev_item_copy(
        item: Handle,
        index: usize,
        target: *mut c_void,
        capacity: usize,
        on_gpu: c_int,
        stream: RawStream,
    ) -> Status;
    pub fn cuev_item_release(item: Handle, stream: RawStream) -> Status;
    pub fn cuev_item_close(item: Handle) -> Status;
    pub fn cuev_event_pollable(event: Handle, ticket: u64, pollable: *mut Handle) -> Status;
    pub fn cuev_consumer_pollable(consumer: Handle, stream: RawStream, pollable: *mut Handle) -> Status;
    pub fn cuev_producer_pollable(producer: Handle, stream: RawStream, pollable: *mut Handle) -> Status;
    pub fn cuev_queue_get_pollable(queue: Handle, pollable: *mut Handle) -> Status;
    pub fn cuev_queue_next_pollable(queue: Handle, pollable: *mut Handle) -> Status;
    pub fn cuev_queue_put_pollable(queue: Handle, pollable: *mut Handle) -> Status;
    pub fn cuev_pollable_fd(pollable: Handle, fd: *mut c_int) -> Status;
    pub fn cuev_pollable_reset(pollable: Handle) -> Status;
    pub fn cuev_pollable_reset_to(pollable: Handle, event: Handle, ticket: u64) -> Status;
    pub fn cuev_pollable_close(pollable: Handle) -> Status;
}
