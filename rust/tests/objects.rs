mod common;

use std::os::raw::{c_int, c_short, c_ulong};
use std::os::unix::io::AsRawFd;
use std::thread;
use std::time::Duration;

use common::{Daemon, PATIENCE};
use cuev::*;

const THREAD: Stream = Stream::THREAD;

fn is_readable(pollable: &Pollable, timeout: Duration) -> bool {
    #[repr(C)]
    struct PollFd(c_int, c_short, c_short);
    extern "C" {
        fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
    }
    unsafe { poll(&mut PollFd(pollable.as_raw_fd(), 1, 0), 1, timeout.as_millis() as c_int) == 1 }
}

#[test]
fn the_library_is_of_this_release_and_the_owners_can_be_shared() {
    fn shared<T: Send + Sync>() {}
    fn sent<T: Send>() {}
    shared::<(Client, Event, LocalEvent, Buffer, Channel, Producer, Consumer, Queue, Pollable, Error)>();
    sent::<Item>();
    assert_eq!(version(), env!("CARGO_PKG_VERSION"));
}

#[test]
fn each_failure_has_its_kind_and_its_message() -> Result<()> {
    let daemon = Daemon::start();
    let client = daemon.connect();
    let event = client.create_counter("ready", Default::default())?;
    assert!(matches!(client.create_counter("ready", Default::default()), Err(Error::AlreadyExists(_))));
    assert!(matches!(client.open_event("redy", Duration::ZERO), Err(Error::NotFound(text)) if text.contains("redy")));
    assert!(matches!(client.open_event("a\0b", None), Err(Error::InvalidArgument(_))));
    assert!(matches!(event.synchronize(Ticket(1), Duration::ZERO), Err(Error::Timeout(_))));
    assert!(matches!(
        client.create_buffer(None, 1 << 60, Device::Host, Default::default()),
        Err(Error::LimitExceeded(_))
    ));
    client.open_event(&event.share()?, None)?.record(THREAD, Duration::MAX)?;
    assert!(matches!(event.synchronize(Ticket(2), PATIENCE), Err(Error::Closed(_))));
    drop(daemon);
    assert!(matches!(event.share(), Err(Error::DaemonLost(_))));
    Ok(())
}

#[test]
fn an_event_numbers_times_and_announces_its_records() -> Result<()> {
    let daemon = Daemon::start();
    let client = daemon.connect();
    let event = client.create_counter(None, EventOptions { timing: true, ..Default::default() })?;
    let mut pollable = event.pollable(Ticket::LATEST)?;
    assert!(!is_readable(&pollable, Duration::ZERO) && !event.query(Ticket(1))?);
    let recorder = client.open_event_to_record(&event.name()?, PATIENCE)?;
    assert_eq!([recorder.record(THREAD, None)?, recorder.record(THREAD, None)?], [Ticket(1), Ticket(2)]);
    assert!(is_readable(&pollable, PATIENCE));
    assert_eq!((event.wait_next(Ticket(0), None)?, event.tickets()?), (Ticket(2), (Ticket(2), Ticket(2))));
    assert!(event.elapsed_ms(Ticket(1), &event, Ticket(2))? > 0.0);
    pollable.reset_to(&event, Ticket(3))?;
    assert!(!is_readable(&pollable, Duration::ZERO));
    recorder.abandon("the disk is full");
    assert!(matches!(event.synchronize(Ticket(3), PATIENCE), Err(Error::PeerLost(text)) if text.contains("disk")));
    Ok(())
}

#[test]
fn a_panic_is_no_clean_end_of_a_channel() -> Result<()> {
    let daemon = Daemon::start();
    for panics in [false, true] {
        let channel = daemon.connect().create_channel(None, 8, Device::Host, Default::default())?;
        let (producer, consumer) = (channel.producer()?, channel.consumer()?);
        let sender = thread::spawn(move || {
            drop(producer.acquire(THREAD, PATIENCE).unwrap());
            let mut slot = producer.acquire(THREAD, PATIENCE).unwrap();
            slot.bytes_mut().unwrap()[..2].copy_from_slice(b"hi");
            slot.publish(THREAD, 2, b"").unwrap();
            assert!(!panics, "on purpose");
        });
        assert_eq!(sender.join().is_err(), panics);
        let message = consumer.receive(THREAD, PATIENCE)?.unwrap();
        assert_eq!((message.bytes()?, message.metadata()?, message.ticket()?), (&b"hi"[..], &b""[..], Ticket(1)));
        let next = consumer.receive(THREAD, PATIENCE);
        match &next {
            Ok(None) => assert!(!panics),
            Err(Error::PeerLost(text)) => assert!(panics && text.contains("a panic")),
            other => panic!("{other:?}"),
        }
    }
    Ok(())
}

#[test]
fn a_queue_carries_parts_until_its_producers_finish() -> Result<()> {
    let daemon = Daemon::start();
    let client = daemon.connect();
    let queue = client.create_queue("queue", QueueOptions { max_items: 2, ..Default::default() })?;
    let buffer = client.create_buffer("zeros", 3, Device::Host, Default::default())?;
    queue.put(b"", None)?;
    queue.put_parts(&[b"head"[..].into(), buffer.memory()?], THREAD, None)?;
    assert!(matches!(queue.put(b"more", Duration::ZERO), Err(Error::Timeout(_))));
    assert!(is_readable(&queue.get_pollable()?, PATIENCE) && !is_readable(&queue.put_pollable()?, Duration::ZERO));
    assert_eq!((queue.size()?, queue.get(PATIENCE)?.bytes(0)?.len()), (2, 0));
    queue.finish()?;
    let item = queue.next(PATIENCE)?.unwrap();
    assert_eq!((item.parts()?, item.bytes(0)?, item.to_vec(1, THREAD)?), (2, &b"head"[..], vec![0; 3]));
    assert!(matches!(item.bytes(2), Err(Error::InvalidArgument(_))));
    assert!(queue.next(PATIENCE)?.is_none());
    Ok(())
}

#[test]
#[ignore = "it needs a driver"]
fn gpu_memory_gives_no_slice_but_can_be_copied() -> Result<()> {
    let daemon = Daemon::start();
    let client = daemon.connect();
    let queue = client.create_queue(None, Default::default())?;
    let buffer = client.create_buffer(None, 5, Device::Gpu(0), Default::default())?;
    let raw = common::new_stream();
    let (memory, stream) = (buffer.memory()?, unsafe { Stream::from_raw(raw, &raw) });
    queue.put(b"hello", None)?;
    unsafe { queue.get(PATIENCE)?.copy_to_gpu(0, memory.address(), memory.len(), stream)? };
    queue.put_parts(&[memory], stream, None)?;
    let item = queue.get(PATIENCE)?;
    assert!(matches!(item.bytes(0), Err(Error::InvalidArgument(_))));
    assert_eq!(item.to_vec(0, stream)?, b"hello");

    let channel = client.create_channel(None, 8, Device::Host, Default::default())?;
    assert!(matches!(channel.producer()?.acquire(stream, PATIENCE)?.bytes_mut(), Err(Error::InvalidArgument(_))));
    let local = LocalEvent::new(Default::default())?;
    local.record(stream)?;
    local.synchronize(PATIENCE)?;
    assert!(local.query()?);
    Ok(())
}
