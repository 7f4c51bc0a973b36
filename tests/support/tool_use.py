"""A tool, and what a scripted model says to call it, in the format of the served tests' template."""

import json

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def call_text(name="weather", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


CALLS = call_text(city="Oslo") + call_text(city="Köln")
FULL_REPLY = f"<think>Two cities.</think>Let me look.{CALLS}"
# The prompt once that reply and its results have come back.
SECOND_PROMPT = f"[tool]weather: Tells it\n[user]Hello|[assistant]{FULL_REPLY}|[tool]Rain|[tool]Sun|[assistant]"
