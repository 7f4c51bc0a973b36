"""Answers a question with the model that is inside this package."""

import argparse
import sys
from importlib import resources

import nspeed


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question, with no network.")
    parser.add_argument("question", nargs="+")
    chat = [{"role": "user", "content": " ".join(parser.parse_args().question)}]
    try:
        # The path is a Path, which nspeed never takes for a hub id, even if the file is missing.
        with resources.as_file(resources.files("ask") / "model.gguf") as path, nspeed.load(path) as model:
            for piece in model.stream(chat, max_new_tokens=128):
                print(piece, end="", flush=True)
    except nspeed.Error as error:
        sys.exit(f"ask: {error}")
    print()
