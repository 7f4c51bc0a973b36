"""Chats as text: messages and tools become a prompt, and a reply becomes reasoning, text and tool calls.

- `prompt.py` fits a chat to its template, which `worker.py` runs in another process.
- `probe.py` learns the `formats.py` of replies from that template, and `response_template.py` reads those that a
  checkpoint declares.
- `parser.py` reads a reply as it streams, and `grammar.py` says which arguments a tool takes. It builds on
  `json_grammar.py`, which also serves `json_schema`.

`decoding/reply.py` and `decoding/reply_constraint.py` join these to tokens.
"""
