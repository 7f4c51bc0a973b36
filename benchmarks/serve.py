"""Measure the total rate of many streaming clients against that of one, through ns-serve. Prints Markdown.

    python benchmarks/serve.py -m model-int4-g128.gguf [--clients 8] [-n 64] [-t 2]

A rate is the tokens of all replies over the time from the first request to the last reply's end, prompts included.
A shared machine's speed drifts, so the two take turns, and the ratio is the median of the rounds' ratios.
Each --draft has a server of its own: by default one without speculation, and one with the default's.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from nspeed.utils.system import cpu_name

_requests = itertools.count(1)


@contextmanager
def server(flags: list[str]) -> Iterator[int]:
    command = [sys.executable, "-m", "nspeed", "serve", "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "NSPEED_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr or ():
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield int(found[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def fetch(port: int, path: str, body: object = None) -> str:
    """The clients share the server's cores, so they use the lightest library."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        sys.exit(text)
    return text


def stream(port: int, tokens: int) -> int:
    # Each prompt begins differently, so that little of it is reused.
    body = {
        "prompt": f"{next(_requests)}. Once upon a time",
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
    }
    events = fetch(port, "/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}})
    return int(json.loads(events.split("\n\n")[-3].removeprefix("data: "))["usage"]["completion_tokens"])


def steps(port: int) -> float:
    return float(re.findall(r"^nspeed_steps_total (\S+)", fetch(port, "/metrics"), re.MULTILINE)[0])


def measure(port: int, clients: int, tokens: int) -> tuple[float, float]:
    """Tokens per second, and per step."""
    before = steps(port)
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        total = sum(pool.map(stream, [port] * clients, [tokens] * clients))
        seconds = time.perf_counter() - started
    return total / seconds, total / (steps(port) - before)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-t", "--threads")
    parser.add_argument("-n", "--tokens", type=int, default=64, help="new tokens in each reply")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--draft", action="append", help="as for ns-serve; may be repeated (default: off and auto)")
    args = parser.parse_args()

    flags = ["-m", args.model, "--batch_size", str(args.clients), *(["-t", args.threads] if args.threads else [])]
    drafts = args.draft or ["off", "auto"]
    runs: dict[tuple[str, int], list[tuple[float, float]]] = {
        (draft, clients): [] for draft in drafts for clients in (1, args.clients)
    }
    with ExitStack() as stack:
        ports = {draft: stack.enter_context(server([*flags, "--draft", draft])) for draft in drafts}
        for port in ports.values():
            measure(port, args.clients, 2)
        for _ in range(args.rounds):
            for (draft, clients), measured in runs.items():
                measured.append(measure(ports[draft], clients, args.tokens))
    print(f"{Path(args.model).name} on {cpu_name()}, {args.tokens} tokens a reply, {args.rounds} rounds\n")
    print("| Draft | Clients | Tokens/s | Tokens a step | Against one client |\n|---|--:|--:|--:|--:|")
    for (draft, clients), measured in runs.items():
        rates, sharing = zip(*measured, strict=True)
        ratios = [rate / alone for rate, (alone, _) in zip(rates, runs[draft, 1], strict=True)]
        cells = (
            Path(draft).name,
            clients,
            spread(list(rates), 1),
            f"{statistics.median(sharing):.2f}",
            spread(ratios, 2),
        )
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
