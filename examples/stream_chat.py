"""A chat of two turns, printed as it is written. The second turn reuses the first one's cache.

python examples/stream_chat.py [MODEL]
"""

import sys

import nspeed

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
messages = []

with nspeed.load(name) as model:
    for question in ("What is the capital of France?", "Which river runs through it?"):
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        reply = ""
        for piece in model.stream(messages, max_new_tokens=48):
            print(piece, end="", flush=True)
            reply += piece
        print()
        messages.append({"role": "assistant", "content": reply})
