"""CPU time of the hook for long streams and for prompts with images, at typical and 10x size."""

import base64
import json
import random
from functools import partial

from cachewatch.call import Call
from cachewatch.fingerprint import fill_fingerprint
from cachewatch.recorder.response_buffer import ResponseBuffer
from tests.support.measurement import measure_cpu_time_s

STREAM_EVENT = b'event: delta\ndata: {"type":"content_block_delta","delta":{"text":"word"}}\n\n'


def feed_stream_events(event_count: int) -> None:
    response_buffer = ResponseBuffer()
    for _ in range(event_count):
        response_buffer.add_chunk(STREAM_EVENT)


def make_image_request(encoded_size_mb: int) -> bytes:
    image_bytes = random.Random(encoded_size_mb).randbytes(encoded_size_mb * 750_000)
    data = base64.b64encode(image_bytes).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    return json.dumps({"messages": [{"role": "user", "content": [image]}]}).encode()


def main() -> None:
    for event_count in (10_000, 100_000):
        cpu_s = measure_cpu_time_s(partial(feed_stream_events, event_count))
        print(f"A stream of {event_count:,} events: {cpu_s / event_count * 1e6:.1f} µs per event")
    for size_mb in (2, 20):
        request = make_image_request(size_mb)
        cpu_s = measure_cpu_time_s(partial(fill_fingerprint, Call(id="", start_us=0), request))
        print(f"A new prompt with a {size_mb} MB image: {cpu_s * 1000:.1f} ms")


if __name__ == "__main__":
    main()
