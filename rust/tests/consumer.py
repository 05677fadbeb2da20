"""Prints the number and the metadata of each message that `python_consumer.rs` sends."""

import sys
from pathlib import Path

import cuev

sys.path.append(str(Path(__file__).parents[2] / "tests/python"))
import driver

stream = driver.Stream() if sys.argv[1] == "gpu" else None
consumer = cuev.open_channel("numbers").consumer()
while True:
    try:
        message = consumer.receive(stream or cuev.HOST, timeout=60)
    except cuev.EndOfStream:
        break
    with message:
        if stream:
            word = stream.load(message.data.data_ptr())
            stream.finish()
        print(word.value if stream else memoryview(message.data).cast("Q")[0], message.metadata.decode())
