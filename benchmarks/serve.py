"""Measure the total rate of many streaming clients against that of one, through ns-serve. Prints Markdown.

    python benchmarks/serve.py -m model-int4-g128.gguf [--clients 8] [-n 64] [-t 2]

A rate is the tokens of all replies over the time from the first request to the last reply's end, prompts included.
A shared machine's speed drifts, so the two take turns, and the ratio is the median of the rounds' ratios.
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
from contextlib import closing, contextmanager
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
    args = parser.parse_args()

    flags = ["-m", args.model, "--batch_size", str(args.clients), *(["-t", args.threads] if args.threads else [])]
    with server(flags) as port:
        measure(port, args.clients, 2)
        rounds = [[measure(port, clients, args.tokens) for clients in (1, args.clients)] for _ in range(args.rounds)]
    print(f"{Path(args.model).name} on {cpu_name()}, {args.tokens} tokens a reply, {args.rounds} rounds\n")
    print("| Clients | Tokens/s | Tokens a step | Ratio |\n|--:|--:|--:|--:|")
    for column, clients in enumerate((1, args.clients)):
        rates, sharing = zip(*(one[column] for one in rounds), strict=True)
        ratios = [one[column][0] / one[0][0] for one in rounds]
        print(f"| {clients} | {spread(list(rates), 1)} | {statistics.median(sharing):.1f} | {spread(ratios, 2)} |")


if __name__ == "__main__":
    main()
