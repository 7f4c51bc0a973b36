"""Small freshly trained tokenizers of each family, saved as transformers saves them."""

import functools
import json

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.runtime.tokenizer.tokenizer import Tokenizer as OurTokenizer

KINDS = ("byte_bpe", "byte_fallback", "unigram", "word_piece")
SPECIAL = ["<unk>", "<s>", "</s>"]
TEXT = [
    "Once upon a time, the quick brown fox didn't jump over 12345 lazy dogs. It's what they've done , isn't it ?",
    "Alle Menschen sind frei und gleich an Würde. Люди рождаются свободными! 人人生而自由 すべての人間は",
    "abc abcd bcd stop STOP User: ### end\n\nnew line\tand tab 'quoted' n v r",
]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tokenizer_folder(folder, kind="byte_bpe", *, change=None, **settings):
    """`change(backend)` edits the tokenizer first, and `settings` go into tokenizer_config.json."""
    backend = Tokenizer.from_str(_trained(kind))
    if change:
        change(backend)
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
        "clean_up_tokenization_spaces": kind == "word_piece",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return folder


def both_tokenizers(folder, spare_rows=0):
    """Ours and transformers'."""
    original = transformers.AutoTokenizer.from_pretrained(folder)
    return OurTokenizer(tokenizer_metadata(folder, len(original) + spare_rows)), original


@functools.cache
def _trained(kind):
    options = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    train = {"byte_bpe": _byte_bpe, "byte_fallback": _byte_fallback, "unigram": _unigram, "word_piece": _word_piece}
    backend = train[kind](options)
    backend.add_tokens([AddedToken("<tool>", normalized=False), AddedToken("[gap]", lstrip=True, rstrip=True)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def _byte_bpe(options):
    """Its way of splitting is one that no other tool knows."""
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?\p{L}{1,5}|\p{N}{2}|\s"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXT, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    return backend


def _byte_fallback(options):
    """Built as Llama 2's is."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.train_from_iterator([line.replace("\n", " ") for line in TEXT], trainers.BpeTrainer(**options))
    document = json.loads(backend.to_str())
    vocabulary = document["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(document))


def _unigram(options):
    backend = Tokenizer(models.Unigram())
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.train_from_iterator(TEXT, trainers.UnigramTrainer(unk_token="<unk>", **options))
    return backend


def _word_piece(options):
    backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    backend.train_from_iterator(TEXT, trainers.WordPieceTrainer(**options))
    return backend
