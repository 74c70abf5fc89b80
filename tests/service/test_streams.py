import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demur.inference.openvino_engine import StreamScheduler


@pytest.mark.parametrize(("rounding", "uses_parallel_streams"), [(0, True), (1e-9, False)])
def test_parallel_streams_are_used_only_if_outputs_are_bit_identical(rounding, uses_parallel_streams):
    stream_counts = []

    def make_runner(stream_count):
        lock = threading.Lock()

        def run(batch):
            assert lock.acquire(blocking=False)
            time.sleep(0.003)
            stream_counts.append(stream_count)
            lock.release()
            return {"logits": batch + (stream_count > 1) * rounding}

        return run

    streams = StreamScheduler(lambda stream_count: [make_runner(stream_count) for _ in range(stream_count)], 2)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(streams.run, np.arange(100.0)))
    assert [output["logits"] for output in outputs] == list(range(100))
    assert (stream_counts.count(2) > 1) == uses_parallel_streams  # one parallel run is the equality check itself
