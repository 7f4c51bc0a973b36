from nspeed.runtime.tokenizer.tokenizer import Tokenizer as Vocabulary

__all__ = ["Vocabulary"]
