import asyncio
import threading

import pytest

import nspeed


def test_the_results_are_those_of_generate(model):
    async def run():
        stream = model.astream("Hi", max_new_tokens=9)
        one, both = await asyncio.gather(*(model.agenerate(prompt, max_new_tokens=9) for prompt in ("Hi", ["A", "Hi"])))
        return [one.text, both[1].text, "".join([piece async for piece in stream]), stream.result.text]

    assert asyncio.run(run()) == [model.generate("Hi", max_new_tokens=9).text] * 4


def test_errors_reach_the_caller(model):
    for call in (lambda: model.agenerate("Hi", top_k=-1), lambda: anext(model.astream("Hi", top_k=-1))):
        with pytest.raises(nspeed.OptionError, match="top_k"):
            asyncio.run(call())


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_stops_the_work_even_within_the_prompt(f32_file, streams):
    steps, started, may_go_on = [], threading.Event(), threading.Event()

    async def run(model):
        call = anext(model.astream([5] * 60)) if streams else model.agenerate([5] * 60)
        task = asyncio.ensure_future(call)
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.sleep(0)
        may_go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    with nspeed.load(f32_file, threads=1, prompt_chunk=8, prefix_cache=False) as model:
        step = model.engine.step
        model.engine.step = lambda feeds: (steps.append(1), started.set(), may_go_on.wait(), step(feeds))[-1]
        asyncio.run(run(model))
        assert (len(steps), model.engine.pages.pages_in_use) == (1, 0)
