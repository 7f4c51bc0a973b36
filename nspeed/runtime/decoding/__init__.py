"""How tokens are chosen from logits. `runtime.generate` picks a search, which is a job for the scheduler.

- Searches: `decode_loop` (greedy and sampling, with `speculative` decoding), `beam_search` and `contrastive_search`.
- At each token, `continuation` applies the `logits_processors` and `constraints`, and later the stopping criteria.
  In between, `sampling` filters and draws.
- `speculative` decides what to guess, from the `ngram_lookup` and the `drafters`.
"""
