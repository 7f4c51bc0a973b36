import os
import time

import pytest

import nspeed


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_more_threads_than_cores_cost_little(int4_file):
    """Threads that wait for each other by spinning would each burn a whole time slice at every op."""

    def cpu_seconds(threads):
        with nspeed.load(int4_file, threads=threads) as model:
            started = time.process_time()
            model.generate([5], max_new_tokens=100, eos_token_id=[])
            return time.process_time() - started, model.engine.threads

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        alone, default = cpu_seconds(None)
        crowded = min(cpu_seconds(8)[0] for _ in range(3))
    finally:
        os.sched_setaffinity(0, allowed)
    assert default == 1
    assert crowded < 8 * alone
