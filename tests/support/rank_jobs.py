"""What the ranks of a test job do. They import neither torch nor pytest, so that they start soon."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

import nspeed
from nspeed import _native
from nspeed.formats.model_file import ModelFile
from nspeed.runtime.engine import Engine
from nspeed.runtime.parallel import rank
from nspeed.runtime.parallel.job import current_leader
from nspeed.runtime.parallel.launch import launch
from nspeed.runtime.parallel.process_group import world
from nspeed.runtime.runner import SequenceInput
from nspeed.utils.platform.memory import peak_rss_mb, reset_peak_rss

PROMPT = list(range(10, 47))


def _outputs(path, ids):
    with nspeed.load(path, threads=1) as model:
        extra = {"decoder_input_ids": [model.engine.encoder.start_token, *ids[:9]]} if model.engine.encoder else {}
        beams = model.generate(ids[:21], max_new_tokens=3, num_beams=2)
        return model.engine.ranks, model.logits(ids, **extra), (beams.token_ids, beams.score)


def _decodings(path):
    short = {"max_new_tokens": 5, "min_new_tokens": 5}
    rows = np.random.default_rng(0).normal(size=(7, 64)).astype(np.float32)
    with nspeed.load(path, threads=2, prompt_chunk=16) as model, nspeed.load(path, threads=1) as draft:
        with ThreadPoolExecutor(2) as pool:
            threads = list(pool.map(lambda one: one.generate(PROMPT, **short), (model, draft)))
        found = {
            "threads": threads,
            "batch": model.generate([PROMPT, PROMPT[:33], [5]], **short),
            "beams": model.generate(PROMPT, num_beams=3, num_return_sequences=3, **short).sequences,
            "samples": model.generate(PROMPT, do_sample=True, seed=1, num_return_sequences=2, **short).sequences,
            "contrastive": [model.generate(PROMPT, penalty_alpha=0.6, top_k=3, **short)],
            "draft": [model.generate(PROMPT, draft=draft, **short)],
            "embeddings": [model.generate(inputs_embeds=rows, **short)],
        }
        unseeded = model.generate(PROMPT, do_sample=True, temperature=2.0, logprobs=True, **short)
    tokens = {name: [one.token_ids for one in results] for name, results in found.items()}
    return tokens, (unseeded.token_ids, unseeded.logprobs)


def observe(files, ids, decoded=None):
    """The outputs of each file, and every kind of decoding of one."""
    return nspeed.run_parallel(
        lambda: ({name: _outputs(path, ids) for name, path in files.items()}, decoded and _decodings(decoded))
    )


def logits_after_giving_memory_back(path, ids):
    def run():
        with ModelFile(path) as file, closing(Engine(file, threads=1, prompt_chunk=16)) as engine:
            engine.all_logits(ids[::-1])
            engine.limit_spare(0)
            assert engine.pages.bytes_made == engine.states.bytes_made == 0
            return engine.all_logits(ids)

    return nspeed.run_parallel(run)


def fed_logits(path, ids, fed):
    """The last logits for an input with the further fields `fed`, and the size of a page on rank 0."""

    def run():
        with ModelFile(path) as file, closing(Engine(file, threads=1)) as engine:
            return engine.step([SequenceInput(engine.new_sequence(), ids, 9, **fed)]), engine.pages.page_bytes

    return nspeed.run_parallel(run)


def describe(path, image):
    def main():
        with nspeed.load(path, threads=1) as model:
            result = model.generate("Once upon", images=[image], max_new_tokens=4, logprobs=True)
        return result.token_ids, result.logprobs

    return nspeed.run_parallel(main)


def reply(path, prompt, options):
    return nspeed.run_parallel(lambda: nspeed.load(path, threads=1).generate(prompt, **options))


def fork_a_child(path):
    """Its exit code, after it has tried the split model and one of its own, and whether the parent's still works."""

    def main():
        with nspeed.load(path, threads=1) as model:
            before = model.logits(PROMPT)
            if (child := os.fork()) == 0:
                signal.alarm(20)
                refused = "forked from rank 0" in _message(lambda: model.logits(PROMPT))
                sys.exit(7 if refused and np.array_equal(nspeed.load(path, threads=1).logits(PROMPT), before) else 1)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), np.array_equal(model.logits(PROMPT), before)

    return nspeed.run_parallel(main)


def growths(paths):
    """For each file, how many MB each rank grows by loading it and running a token."""

    def one_token(path):
        with ModelFile(path) as file, closing(Engine(file, threads=1)) as engine:
            engine.extend(engine.new_sequence(), [0])

    comm, found = world(), []
    for path in paths:
        reset_peak_rss()
        before = peak_rss_mb()
        nspeed.run_parallel(lambda path=path: one_token(path))
        found.append(comm.gather(peak_rss_mb() - before))
    return found


def _message(action):
    try:
        action()
    except (nspeed.Error, ValueError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return None


class _ShortOfPages(_native.Program):
    pages = 0

    def add_page(self, windowed):
        self.pages += 1
        if self.pages == 2:
            raise MemoryError
        return super().add_page(windowed)


def mishaps(path, other):
    """The message of each thing that goes wrong. Where the model should go on, its logits afterwards."""
    found = {}

    def on_rank_one(target, name, replacement, main):
        with mock.patch.object(target, name, replacement if launch().rank == 1 else getattr(target, name)):
            return nspeed.run_parallel(main)

    def try_load():
        return _message(lambda: nspeed.load(path))

    def recover(name, action):
        with nspeed.load(path, threads=1) as model:
            found[name] = _message(lambda: action(model)), model.logits(PROMPT)

    def interrupt(model):
        group = current_leader().group
        tell = group.broadcast
        with mock.patch.object(group, "broadcast", lambda message: (tell(message), signal.raise_signal(signal.SIGINT))):
            model.logits(PROMPT)

    def refused_step(model):
        model.engine.pages.program.run([_native.Request([1], 0, 1, 0, [])], np.empty((0, 320), np.float32), False)

    for name, seen in (("missing", Path(path).with_name("missing.gguf")), ("different", other)):
        found[name] = on_rank_one(rank, "ModelFile", lambda _, more, seen=seen: ModelFile(seen, more), try_load)
    found["isa"] = on_rank_one(_native, "available_isas", lambda: ["other"], try_load)
    on_rank_one(_native, "Program", _ShortOfPages, lambda: recover("memory", lambda model: model.logits(PROMPT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    nspeed.run_parallel(lambda: (recover("interrupt", interrupt), recover("refused", refused_step)))
    if late := nspeed.run_parallel(lambda: nspeed.load(path)):
        found["late"] = _message(lambda: late.logits(PROMPT))
        found["threads"] = late.engine.threads
    return found


def die_in_a_step(path):
    class Dying(_native.Program):
        def run(self, *arguments):
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(_native, "Program", Dying if launch().rank == 1 else _native.Program):
        nspeed.run_parallel(lambda: nspeed.load(path, threads=1).logits(PROMPT))
