"""A chat goes on after Ctrl-C, so the cache must survive one at any point."""

import itertools
import sys
from contextlib import contextmanager

import nspeed
from nspeed.runtime.cache import kv_cache, prefix_cache

START, OTHER = list(range(5, 45)), list(range(100, 170))
WATCHED = (kv_cache.__file__, prefix_cache.__file__)


@contextmanager
def interrupted_after(count):
    """Python acts on a signal as a call starts or ends."""
    events = itertools.count()

    def watch(frame, event, argument):
        if event != "c_call" and frame.f_code.co_filename in WATCHED and next(events) == count:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def logprobs(model, prompt):
    return model.generate(prompt, max_new_tokens=1, logprobs=True).logprobs


def test_an_interrupt_anywhere_in_the_cache_changes_no_later_output(int4_file):
    later = [OTHER, [*START, 7]]
    with nspeed.load(int4_file, threads=1, prefix_cache=False) as model:
        expected = [logprobs(model, prompt) for prompt in later]
    for count in itertools.count():
        with nspeed.load(int4_file, threads=1) as model:
            logprobs(model, START)
            try:
                with interrupted_after(count):
                    logprobs(model, [*START, 6])
                break
            except KeyboardInterrupt:
                assert [logprobs(model, prompt) for prompt in later] == expected, count
    assert count > 50
