"""Tokenizers whose class lives in the checkpoint's own code, rebuilt from their vocabulary files without it."""
