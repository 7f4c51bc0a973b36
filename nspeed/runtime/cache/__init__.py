"""The paged KV cache, the recurrent states, and the reuse of prefixes from memory and from disk."""
