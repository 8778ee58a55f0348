import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mptjax._runtime import pooling


@pytest.mark.parametrize("broken", [False, True])
def test_waiting_rows_share_a_block_and_its_fate(monkeypatch, broken):
    blocks, held = [], threading.Event()

    def solve(function, shared, rows, size):
        blocks.append(len(rows))
        assert held.wait(30)
        if broken:
            raise MemoryError
        return -rows

    monkeypatch.setattr(pooling, "map_blocks", solve)
    monkeypatch.setattr(pooling, "cores", lambda: 1)
    requests = [np.arange(2) + 10 * i for i in range(9)]
    with ThreadPoolExecutor(9) as threads:
        answers = [threads.submit(pooling.map_pooled, None, None, rows, 8) for rows in requests]
        with pooling._lock:
            while not pooling._lock.wait_for(lambda: len(pooling._waiting) == 8, 0.01):
                assert not any(answer.done() for answer in answers)
        held.set()
    assert blocks == [2, 8, 8]
    for rows, answer in zip(requests, answers, strict=True):
        assert isinstance(answer.exception(), MemoryError) if broken else np.array_equal(answer.result(), -rows)
