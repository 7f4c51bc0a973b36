"""Small freshly trained SentencePiece and tiktoken vocabularies, in folders as their publishers lay them out."""

import base64
import functools
import io
import json

import sentencepiece
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support.models.tokenizer_folders import TEXT

CORPUS = [*TEXT, "people and philosophers sop it up, 2024\uff0c\u95ee\uff1a\u7b54\uff1a [Round 1]    indented"] * 3
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@functools.cache
def sentencepiece_model(*symbols, **options):
    settings = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False} | options
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=480 + len(symbols),
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=list(symbols),
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


@functools.cache
def tiktoken_ranks():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, text)): rank for text, rank in trained.get_vocab().items()}
    return ranks | {b" zebra": len(ranks)}  # No merge leads to it.


def tiktoken_file():
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in tiktoken_ranks().items())


def tiktoken_encoding(digits):
    return tiktoken.Encoding("small", pat_str=WORDS % digits, mergeable_ranks=tiktoken_ranks(), special_tokens={})


def write_files(folder, name, vocabulary, **documents):
    (folder / name).write_bytes(vocabulary)
    for stem, document in documents.items():
        (folder / f"{stem}.json").write_text(json.dumps(document))
    return folder
