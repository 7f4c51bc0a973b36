"""A generation that is driven a step at a time by someone else, and can give up its pages in between."""

from nspeed.runtime.engine import Engine, Feed
from nspeed.runtime.generate import Generation
from nspeed.runtime.kv_cache import pages_for
from nspeed.runtime.results import Result
from nspeed.runtime.scheduler import Answer, Ask, Job


class Task:
    """Only the batcher's thread changes it, but for `cancelled`. Others may read `output` as it grows."""

    def __init__(self, generation: Generation, job: Job[Result] | None = None, after: "Task | None" = None) -> None:
        """`job` wraps the generation's own. It waits for `after` to read its prompt, so as to reuse those pages."""
        self.output = generation.output
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.cancelled = False
        self.ended = False
        self.turn = 0  # The step in which it last ran.
        self._job = job or generation.job()
        self._after = after
        self._ask = Ask([])
        self._lost = 0  # The length that the job's sequence had before it was emptied.
        self._asked: dict[int, Ask] = {}  # By the sequence's length, where keys depend on how the tokens were fed.

    @property
    def may_start(self) -> bool:
        return self._after is None or self._after.ended or bool(self._after.output.tokens)

    @property
    def pages(self) -> int:
        """What a single sequence needs for its prompt and its next step, if it shares no page."""
        return pages_for(len(self.output.ids))

    def ask(self, engine: Engine, chunk: int) -> Ask:
        if not self._lost:
            if engine.rope.dynamic or engine.shares_scales:
                self._asked |= {feed.sequence.length: self._ask for feed in self._ask.feeds[:1]}
            return self._ask
        sequence = self._ask.feeds[0].sequence
        if sequence.length in self._asked:
            return self._asked[sequence.length]
        # These tokens were made for the length that the ask after them has in view, on which RoPE may depend.
        end, following = next(iter(self._asked.items()), (self._lost, self._ask))
        horizon = end + len(following.feeds[0].token_ids) + following.feeds[0].remaining
        ids = self.output.ids[:end].tolist()
        start, stop = sequence.length, engine.chunk_end(ids, sequence.length, chunk)
        return Ask([Feed(sequence, ids[start:stop], 0, horizon - stop)], stop - start)

    def advance(self, answer: Answer | None = None) -> None:
        """Start the job, or give it the answer to `ask`."""
        if self._lost:
            if self._ask.feeds[0].sequence.length == self._lost:
                self._lost = 0
            return
        try:
            before, self._ask = self._ask, next(self._job) if answer is None else self._job.send(answer)
            if self._asked and before.feeds[0].sequence is not self._ask.feeds[0].sequence:
                self._asked = {}  # The job has begun again.
        except StopIteration as stop:
            self.result = stop.value
            self.end()
        except BaseException as error:  # A panic in a Rust library is no Exception, and must not end the other tasks.
            self.end(error)

    def give_up_pages(self) -> None:
        """The tokens are read again later. That gives the same keys and values, so the job notices nothing."""
        (feed,) = self._ask.feeds
        self._lost = self._lost or feed.sequence.length
        feed.sequence.release()

    def end(self, error: BaseException | None = None) -> None:
        try:
            self._job.close()
        except Exception as failure:  # It would end the batcher's thread, and every other task would wait for ever.
            error = error or failure
        self.error, self._after, self._ask, self._asked = error, None, Ask([]), {}
        self.ended = True
