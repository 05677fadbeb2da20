//! A producer in Rust sends numbers to `consumer.py`.

mod common;

use std::env;
use std::os::raw::{c_int, c_void};
use std::process::{Command, Stdio};

use common::{Daemon, PATIENCE};
use cuev::{ChannelOptions, Device, Producer, Result, Stream};

const COUNT: u64 = 50;

fn send_to_python(device: Device, ipc: bool, send: impl Fn(&Producer, u64) -> Result<()>) -> Result<()> {
    let daemon = Daemon::start();
    let options = ChannelOptions { slots: 2, ipc, ..Default::default() };
    let producer = daemon.connect().create_channel("numbers", 8, device, options)?.producer()?;
    let consumer = Command::new(env::var("PYTHON").unwrap_or_else(|_| "python3".into()))
        .args(["tests/consumer.py", if device == Device::Host { "host" } else { "gpu" }])
        .envs([("CUEV_SOCKET", daemon.socket.as_str()), ("CUEV_AUTOSTART", "0")])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let sent = producer
        .wait_for_consumers(1, PATIENCE)
        .and_then(|()| (1..=COUNT).try_for_each(|number| send(&producer, number)));
    drop(producer);
    let output = consumer.wait_with_output().unwrap();
    let expected: String = (1..=COUNT)
        .map(|number| format!("{} bytes of {number}\n", u64::from_ne_bytes([number as u8; 8])))
        .collect::<Vec<_>>()
        .concat();
    assert_eq!((sent, String::from_utf8(output.stdout).unwrap(), output.status.code()), (Ok(()), expected, Some(0)));
    Ok(())
}

#[test]
fn on_the_host() -> Result<()> {
    send_to_python(Device::Host, false, |producer, number| {
        let mut slot = producer.acquire(Stream::THREAD, PATIENCE)?;
        slot.bytes_mut()?.fill(number as u8);
        slot.publish(Stream::THREAD, 8, format!("bytes of {number}").as_bytes())
    })
}

#[test]
#[ignore = "it needs a driver"]
fn on_a_gpu() -> Result<()> {
    let raw = common::new_stream();
    let stream = unsafe { Stream::from_raw(raw, &raw) };
    let fill: extern "C" fn(u64, u8, usize, *mut c_void) -> c_int = unsafe { common::driver("cuMemsetD8Async") };
    for ipc in [false, true] {
        send_to_python(Device::Gpu(0), ipc, |producer, number| {
            let slot = producer.acquire(stream, PATIENCE)?;
            assert_eq!(fill(slot.memory()?.address(), number as u8, 8, raw), 0);
            slot.publish(stream, 8, format!("bytes of {number}").as_bytes())
        })?;
    }
    Ok(())
}
