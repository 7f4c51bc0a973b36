"""Limits come from files that stand in for /proc and /sys, but for one test under a real `ulimit -v`."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import nspeed
from nspeed.api.load import open_model_file
from nspeed.errors import OutOfMemoryError
from nspeed.formats.weights import lookup_tables
from nspeed.runtime import memory
from nspeed.runtime.cache.kv_cache import PagePool
from nspeed.runtime.generate import Generation
from nspeed.runtime.runner import SequenceInput
from nspeed.runtime.scheduler_thread import SchedulerThread, ServedJob
from support.generation import assert_no_page_is_held
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.gated_delta import write_text
from support.serving import wait_until

V1, V2, MB = "sys/fs/cgroup/memory/", "sys/fs/cgroup/", 10**6
MACHINE = {"proc/meminfo": "MemTotal: 4000000 kB\nMemAvailable: 1000000 kB\nSwapFree: 0 kB"}
WITH_SWAP = {"proc/meminfo": "MemAvailable: 1000000 kB\nSwapFree: 500000 kB"}
IN_V2 = {
    "proc/self/cgroup": "0::/a/b",
    V2 + "a/b/memory.max": "max",
    V2 + "a/memory.max": 500 * MB,
    V2 + "a/memory.current": 490 * MB,
    V2 + "a/memory.stat": f"anon 1\nactive_file {200 * MB}\ninactive_file {90 * MB}",
}
IN_V1 = {
    "proc/self/cgroup": "4:memory:/as/the/host/names/it",
    V1 + "memory.limit_in_bytes": 500 * MB,
    V1 + "memory.usage_in_bytes": 400 * MB,
    V1 + "memory.stat": f"active_file 1\ntotal_active_file {50 * MB}",
}
WITH_ZFS = {
    "proc/spl/kstat/zfs/arcstats": f"name  type data\nc_min  4  {100 * MB}\nsize  4  {900 * MB}\nhdr_size  4  7",
}
LIMITED = {
    "proc/self/limits": f"Max data size  unlimited  unlimited  bytes\nMax address space  {612 * MB}  unlimited  bytes",
    "proc/self/status": "VmSize:\t  500000 kB",
}
SHORT = {"max_new_tokens": 4, "min_new_tokens": 4}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.fixture
def leave(system, monkeypatch):
    """Sets what the machine has free, which each page of the cache then uses up."""
    monkeypatch.setattr(memory, "_CACHE_RESERVE", memory.RESERVE)
    free, take = [0], PagePool.take

    def leave(nbytes):
        free[0] = nbytes
        system({"proc/meminfo": f"MemAvailable: {nbytes + memory.RESERVE}"})

    def counted(pool, windowed=False):
        if not pool.spare_pages:
            leave(free[0] - pool.program.page_bytes)
        return take(pool, windowed)

    monkeypatch.setattr(PagePool, "take", counted)
    return leave


@pytest.mark.parametrize(
    ("files", "megabytes", "limit"),
    [
        (MACHINE, 1024, "this machine"),
        (WITH_SWAP, 1536, "this machine"),
        (MACHINE | WITH_ZFS, 1824, "this machine"),
        (MACHINE | IN_V2, 300, "limit of 500.0 MB"),
        (WITH_SWAP | IN_V2, 812, "container"),
        (WITH_SWAP | IN_V2 | {V2 + "a/memory.swap.max": 0}, 300, "container"),
        (MACHINE | IN_V1, 150, "container"),
        (MACHINE | IN_V1 | {V1 + "memory.kmem.usage_in_bytes": 200 * MB}, 350, "container"),
        (MACHINE | IN_V1 | {V1 + "memory.stat": ""}, 500, "container"),
        (WITH_SWAP | IN_V1 | {V1 + "memory.memsw.limit_in_bytes": 600 * MB}, 250, "container"),
        (MACHINE | IN_V1 | {V1 + "memory.limit_in_bytes": 2**63 - 4096}, 1024, "this machine"),
        (MACHINE | IN_V2 | LIMITED, 100, "ulimit -v"),
    ],
)
def test_free_memory_is_what_the_tightest_limit_leaves(system, files, megabytes, limit):
    system(files)
    room = memory.free_memory(0)
    assert room.nbytes == megabytes * MB
    assert limit in room.limit


def test_nothing_is_refused_without_figures_or_with_the_check_off(system, model, monkeypatch):
    assert memory.free_memory() is None
    system({"proc/meminfo": "MemAvailable: 0 kB"})
    monkeypatch.setenv("NSPEED_MEMORY_CHECK", "off")
    assert len(model.generate([5] * 100, **SHORT).token_ids) == 4


def test_mapped_weights_that_do_not_fit_run_with_a_warning(f32_file, leave, caplog):
    leave(f32_file.stat().st_size)
    nspeed.load(f32_file).close()
    assert not caplog.text
    leave(f32_file.stat().st_size // 2)
    with nspeed.load(f32_file) as model:
        assert len(model.generate([5], **SHORT).token_ids) == 4
    assert "too large for memory" in caplog.text


def test_weights_that_have_to_be_copied_are_refused(f32_file, leave, tmp_path):
    blocks = nspeed.quantize_model(
        tiny_checkpoint(tmp_path / "tiny"), tmp_path / "q8.gguf", precision="q8_0", threads=1
    )
    leave(1000)
    with pytest.raises(OutOfMemoryError, match=r"too large for memory.*this machine leaves 1,000 bytes.*numa"):
        nspeed.load(f32_file, numa="interleave")
    with pytest.raises(OutOfMemoryError, match="own formats"):
        nspeed.load(blocks)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_table_that_is_only_looked_up_takes_no_room(leave, tmp_path, monkeypatch, copies):
    monkeypatch.setattr(lookup_tables, "LEAST_BYTES", 0)
    checkpoint = tiny_checkpoint(tmp_path / "tiny", tie_word_embeddings=False)
    with open_model_file(nspeed.quantize_model(checkpoint, tmp_path / "q8.gguf", precision="q8_0", threads=1)) as file:
        table = file.weights["token_embd.weight"].data_bytes
        others = sum(weight.data_bytes for weight in file.weights.values()) - table
        leave(copies * others)
        memory.check_weights(file, interleave=copies == 2)
        leave(copies * others - table)
        with pytest.raises(OutOfMemoryError):
            memory.check_weights(file, interleave=copies == 2)


def test_a_context_that_would_not_fit_when_full_still_serves_short_texts(f32_file, model, leave, caplog):
    leave(8 * model.engine.pages.program.page_bytes)
    nspeed.load(f32_file).close()
    assert "context" not in caplog.text
    with nspeed.load(f32_file, context_length=512) as short:
        assert len(short.generate([5], **SHORT).token_ids) == 4
    assert "A context of 512 tokens is too large for memory" in caplog.text


def test_a_prompt_that_cannot_fit_fails_before_its_first_chunk(f32_file, model, leave):
    with nspeed.load(f32_file, prompt_chunk=8) as small:
        leave(8 * small.engine.pages.program.page_bytes)
        with pytest.raises(OutOfMemoryError, match=r"context of 400 tokens.*memory_dtype int8_rotated"):
            small.generate([5] * 400)
        assert small.engine.pages.spare_pages == small.engine.pages.pages_in_use == 0
        with pytest.raises(OutOfMemoryError, match="logits of 400 tokens"):
            small.logits([5] * 400)


def test_a_text_that_outgrows_memory_fails_and_kept_prefixes_make_room_for_the_next(f32_file, model, leave):
    options = {"max_new_tokens": 100, "min_new_tokens": 100}
    leave(10**9)
    expected = model.generate([7], **options).token_ids
    with nspeed.load(f32_file) as small:
        leave(5 * small.engine.pages.program.page_bytes + 8000)
        with pytest.raises(OutOfMemoryError, match="context of 161 tokens"):
            small.generate([5], max_new_tokens=400, min_new_tokens=400)
        assert small.generate([7], **options).token_ids == expected


def leave_for_the_cache(engine, nbytes, monkeypatch):
    """A machine on which only the cache takes memory, and on which what it gives back is free again."""

    def free_memory(_reserve):
        made = engine.pages.bytes_made + (engine.states.bytes_made if engine.states else 0)
        return memory.MemoryBudget(nbytes - made, "it")

    monkeypatch.setattr(memory, "free_memory", free_memory)
    monkeypatch.setattr(memory, "_MOST_UNCHECKED", 0)
    engine.guard.widest_step = engine.context_length


def test_pages_of_a_sliding_window_count_as_they_are_held(tmp_path, monkeypatch):
    windows = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    path = nspeed.convert_model(tiny_checkpoint(tmp_path, "qwen2", **SIZES["llama"] | windows), tmp_path / "f32.gguf")
    with nspeed.load(path, threads=1, prompt_chunk=32) as model:
        room = 17 * model.engine.pages.page_bytes // 2
        leave_for_the_cache(model.engine, room, monkeypatch)
        with pytest.raises(OutOfMemoryError, match="batch of 9 texts"):
            model.engine.step([SequenceInput(model.engine.new_sequence(), [5]) for _ in range(9)])
        # A long text needs 13 pages of one kind and 3 of the other, and a batch needs as many of each as it has texts.
        for prompts in ([[5] * 400], [[token] * 3 for token in range(8)], [[6] * 400]):
            assert all(len(one.token_ids) == 4 for one in model.generate(prompts, **SHORT))
            assert model.engine.pages.bytes_made <= room


def test_the_copy_of_a_shared_page_counts(f32_file, monkeypatch):
    with nspeed.load(f32_file, threads=1) as model:
        leave_for_the_cache(model.engine, 3 * model.engine.pages.page_bytes, monkeypatch)
        with pytest.raises(OutOfMemoryError, match="batch of 5 texts"):
            model.generate([5] * 9, num_beams=5, **SHORT)


def test_kept_states_make_room_for_pages(tmp_path, monkeypatch):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    with nspeed.load(nspeed.convert_model(write_text(tmp_path, **sizes), tmp_path / "f32.gguf"), threads=1) as model:
        states = model.engine.states
        room = states.bytes_of(6, 3) + 6 * model.engine.pages.page_bytes
        leave_for_the_cache(model.engine, room, monkeypatch)
        for token in range(5):
            model.generate([token] * 9, **SHORT)
        assert states.states_in_use >= 5
        assert len(model.generate([9] * 400, **SHORT).token_ids) == 4


def test_an_allocation_that_fails_leaves_the_model_usable(model, monkeypatch):
    def refuse(*_):
        raise MemoryError

    expected = model.logits([5] * 40)
    with monkeypatch.context() as patch:
        patch.setattr(PagePool, "take", refuse)
        for call in (model.logits, model.generate, lambda ids: list(model.stream(ids))):
            with pytest.raises(OutOfMemoryError, match="refused more memory"):
                call([5] * 40)
    assert model.engine.pages.pages_in_use == 0
    np.testing.assert_array_equal(model.logits([5] * 40), expected)


def test_a_stream_explains_an_allocation_that_fails_outside_the_engine(model, monkeypatch):
    def refuse(*_):
        raise MemoryError

    with pytest.raises(OutOfMemoryError, match="refused more memory"):
        list(model.stream([5], logits_processor=refuse))
    monkeypatch.setattr(model.engine, "checked", refuse)
    with pytest.raises(OutOfMemoryError, match="refused more memory"):
        model.stream([5])
    assert_no_page_is_held(model)


def test_a_request_that_cannot_fit_fails_alone(f32_file, model, leave):
    expected = model.generate([7], **SHORT).token_ids
    with nspeed.load(f32_file, prompt_chunk=8) as small:
        leave(8 * small.engine.pages.program.page_bytes)
        jobs = [ServedJob(Generation(small.generator.prepare(SHORT), prompt)) for prompt in ([7], [5] * 400)]
        thread = SchedulerThread(small, lambda jobs: None, 2)
        thread.submit(jobs)
        wait_until(lambda: not thread.load)
        thread.close()
        assert jobs[0].result.token_ids == expected
        assert isinstance(jobs[1].error, OutOfMemoryError)
        assert_no_page_is_held(small)


def test_a_dropped_model_is_freed_at_once(f32_file):
    gc.disable()
    try:
        engine = weakref.ref(nspeed.load(f32_file).engine)
        assert engine() is None
    finally:
        gc.enable()


UNDER_A_LIMIT = """
import re, resource, sys, nspeed

model = nspeed.load(sys.argv[1], threads=1, prompt_chunk=64)
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[2]), resource.getrlimit(resource.RLIMIT_AS)[1]))
expected = model.generate([5], max_new_tokens=40).token_ids
try:
    model.generate([[token] * 300 for token in range(100)], batch_size=100, min_new_tokens=200)
except nspeed.Error as error:
    print(error)
assert model.generate([5], max_new_tokens=40).token_ids == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("check", "room", "message"),
    # At some of these limits, the kept prefixes hold every page that the system grants.
    [("on", 36 * MB, "`ulimit -v` leaves"), *(("off", 5 * MB + n * 100_000, "refused more memory") for n in range(3))],
)
def test_the_host_outlives_a_real_limit(f32_file, check, room, message, monkeypatch):
    monkeypatch.setenv("NSPEED_MEMORY_CHECK", check)
    command = [sys.executable, "-c", UNDER_A_LIMIT, f32_file, str(room)]
    assert message in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
