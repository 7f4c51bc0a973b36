"""Measure what speculative decoding gains on chats, against `draft="off"`. Prints Markdown.

    python benchmarks/speculation.py -m model-int4-g128.gguf --questions question.jsonl [--draft small.gguf] [-t 2]

The questions are MT-Bench's, from lm-sys/FastChat, and the chats are the first of each category. The text from which
the n-gram table is learned was written without them.

A rate is a task's new tokens over the time from each reply's first token to its last, with a draft model's prefill.
A shared machine's speed drifts, so the contenders take turns within each reply. A speed-up is that of one round.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import nspeed
from nspeed.utils.system import cpu_name

PIECES_PER_TURN = 10
STORY = "Write a long story about a lighthouse keeper who finds something strange on the beach."
COPY_AND_EDIT = '''Rename the variable `total` to `amount` in this code. Reply with the whole code, and nothing else.

```python
def invoice(items, tax_rate, discount=0.0):
    """Return the price of an order, with tax."""
    total = 0.0
    for name, price, quantity in items:
        if quantity <= 0:
            raise ValueError(f"The quantity of {name} must be positive")
        total += price * quantity
    if discount:
        total -= total * discount
    shipping = 0.0 if total > 100 else 4.95
    return round(total * (1 + tax_rate) + shipping, 2)
```'''


UNFILTERED = {"do_sample": True, "seed": 0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "Copy and edit": ([COPY_AND_EDIT], {}),
    "A story at temperature 1": ([STORY], UNFILTERED | {"temperature": 1.0}),
    "Noise, at temperature 5": ([STORY], UNFILTERED | {"temperature": 5.0, "eos_token_id": []}),
}


class Reply(NamedTuple):
    result: nspeed.Result
    seconds: float


def rate(replies: Sequence[Reply]) -> float:
    """A reply's first token comes from the prompt's step."""
    return sum(len(one.result.token_ids) - 1 for one in replies) / sum(one.seconds for one in replies)


def spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def take_turns(model: nspeed.Model, drafts: dict[str, Any], text: str, **options: Any) -> dict[str, Reply]:
    """A stream runs only while it is read, and all give the same pieces."""
    prompt: Any = [{"role": "user", "content": text}] if model.tokenizer.chat_template else text
    options |= {"ignore_generation_config": True}
    streams, seconds, order = {}, {}, list(drafts)
    for name in order:
        started = time.perf_counter()
        streams[name] = model.stream(prompt, draft=drafts[name], **options)
        next(streams[name].steps, None)  # The prefill, and the first guesses.
        seconds[name] = time.perf_counter() - started
    while any(stream.result is None for stream in streams.values()):
        for name in order:
            started = time.perf_counter()
            list(islice(streams[name], PIECES_PER_TURN))
            seconds[name] += time.perf_counter() - started
        order.reverse()
    results = {name: stream.result for name, stream in streams.items() if stream.result}
    replies = {name: Reply(result, seconds[name] - result.timings.prefill_s) for name, result in results.items()}
    for name, reply in replies.items():
        if reply.result.token_ids != replies["off"].result.token_ids:
            raise SystemExit(f"The draft {name} changed the reply to {text!r:.60}.")
    return replies


def first_questions(path: Path) -> list[str]:
    firsts: dict[str, str] = {}
    for row in map(json.loads, path.read_bytes().splitlines()):
        firsts.setdefault(row["category"], row["turns"][0])
    return list(firsts.values())


def measure(args: argparse.Namespace) -> None:
    tasks = {"Ordinary chats": (first_questions(args.questions), {})} | TASKS
    with ExitStack() as stack:

        def load(path: Path) -> nspeed.Model:
            return stack.enter_context(nspeed.load(path, threads=args.threads, prefix_cache=False))

        model = load(args.model)
        drafts: dict[str, Any] = {"off": "off", "auto": "auto"}
        if args.draft:
            drafts[args.draft.name] = load(args.draft)
        take_turns(model, drafts, STORY, max_new_tokens=8)  # Touches the weights.
        print(f"{model.path.name} on {cpu_name()}, {model.engine.isa}, {model.engine.threads} threads, ", end="")
        print(f"up to {args.tokens} tokens a reply, {args.rounds} rounds\n")
        print("| Task | Draft | Guesses accepted | Tokens/s | Speed-up |\n|---|---|--:|--:|--:|")
        for task, (texts, options) in tasks.items():
            rounds = []
            for _ in range(args.rounds):
                chats = [take_turns(model, drafts, text, max_new_tokens=args.tokens, **options) for text in texts]
                rounds.append({name: [chat[name] for chat in chats] for name in drafts})
            for name in drafts:
                timings = [reply.result.timings for one in rounds for reply in one[name]]
                guesses = (
                    f"{sum(one.accepted_tokens for one in timings)} of {sum(one.drafted_tokens for one in timings)}"
                )
                rates = spread([rate(one[name]) for one in rounds], 1)
                gains = spread([rate(one[name]) / rate(one["off"]) for one in rounds], 2)
                print(f"| {task} | {name} | {guesses} | {rates} | {gains} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", type=Path, required=True)
    parser.add_argument("--questions", type=Path, required=True, help="MT-Bench's question.jsonl")
    parser.add_argument("--draft", type=Path, help="also speculate with this model")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--tokens", type=int, default=80, help="the most new tokens in a reply")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    try:
        measure(parser.parse_args())
    except nspeed.Error as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
