"""Tiny random embedders and rerankers, as sentence-transformers saves them, and that library as their oracle."""

import functools
import io
import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from tokenizers import Tokenizer, processors

import nspeed
from support.models import checkpoints

ENCODERS = ("bert", "roberta", "xlm-roberta", "mpnet", "modernbert", "nomic_bert")
TEXTS = [
    "a",
    "The quick brown fox, said the Assistant!",
    "Größe, DÉJÀ vu, cafe\u0301; Привет 你好 こんにちは नमस्ते 🙂",
    checkpoints.TRAINING_TEXT,
]
QUERY = "Who jumps over the dog?"
WIDTH = 64
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_OWN = {
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"num_hidden_layers": 4, "local_attention": 10, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 32},
    "gemma3_text": {
        **{"num_key_value_heads": 2, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 10},
        **{"num_hidden_layers": 6, "use_bidirectional_attention": True},
    },
}
_OLD_FLAGS = {
    "cls": "cls_token",
    "mean": "mean_tokens",
    "max": "max_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def save_encoder(folder, model_type="bert", *, pooling="mean", normalize=True, dense=(), settings=None, **config):
    """Save an embedder in the layout of most published ones. With no `pooling`, it is the bare model.

    `dense` has the config of each Dense module, and `settings` the prompts and `max_seq_length`, `do_lower_case` and
    `include_prompt`.
    """
    folder, settings = save_model(folder, model_type, transformers.AutoModel, **config), dict(settings or {})
    if pooling is None:
        return folder
    modes = [pooling] if isinstance(pooling, str) else pooling
    flags = {f"pooling_mode_{flag}": mode in modes for mode, flag in _OLD_FLAGS.items()}
    flags |= {"word_embedding_dimension": WIDTH, "include_prompt": settings.pop("include_prompt", True)}
    modules = [("Pooling", flags), *(("Dense", one) for one in dense), *[("Normalize", None)] * normalize]
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, values) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if values:
            write_json(folder / path / "config.json", values)
        if kind == "Dense":
            generator, shape = torch.Generator().manual_seed(index), (values["out_features"], values["in_features"])
            shapes = {"linear.weight": shape, **({"linear.bias": shape[:1]} if values.get("bias", True) else {})}
            tensors = {name: torch.randn(size, generator=generator) / 6 for name, size in shapes.items()}
            save_file(tensors, folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    own = {name: settings.pop(name) for name in ("max_seq_length", "do_lower_case") if name in settings}
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": False, **own})
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def save_reranker(folder, model_type="bert", **config):
    """A cross-encoder with a classifier head."""
    return save_model(folder, model_type, transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | config)


def save_model(folder, model_type, auto_class, *, cased=False, **config):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _save_tokenizer(folder, model_type, cased)
    ids = {
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    settings = {
        "vocab_size": len(tokenizer),
        "max_position_embeddings": 258,
        **ids,
        **_SIZES,
        **_OWN.get(model_type, {}),
    }
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings | config))
    checkpoints.randomize(model, 0)
    model.save_pretrained(folder)
    return folder


def write_json(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(values))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def converted(folder, **options):
    """The checkpoint, loaded with nothing rounded."""
    return nspeed.load(nspeed.convert_model(folder, folder / "model.gguf", **options), threads=1, memory_dtype="f32")


def reference_vectors(folder, texts=TEXTS, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def reference_scores(folder, documents=TEXTS, query=QUERY, **options):
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(folder), device="cpu").predict(pairs, activation_fn=torch.nn.Identity(), **options)


def assert_close(found, expected):
    """Sums in another order stay well below this, and a wrong weight or window is far above."""
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def _save_tokenizer(folder, model_type, cased):
    if model_type in ("bert", "nomic_bert"):
        tokenizer = transformers.BertTokenizer(
            _word_pieces("[PAD] [UNK] [CLS] [SEP] [MASK]", cased), do_lower_case=not cased
        )
    elif model_type == "mpnet":
        tokenizer = transformers.MPNetTokenizer(_word_pieces("<s> <pad> </s> [UNK] <mask>", cased))
    elif model_type == "xlm-roberta":
        (folder / "sentencepiece.bpe.model").write_bytes(_sentencepiece_model())
        tokenizer = transformers.XLMRobertaTokenizer.from_pretrained(folder)
    else:
        tokenizer = _byte_level(model_type)
    tokenizer.model_max_length = 256
    tokenizer.save_pretrained(folder)
    return tokenizer


def _word_pieces(special, cased):
    letters = string.ascii_lowercase + "ßприветこんにちはनमसत" + (string.ascii_uppercase + "öÉÀП" if cased else "")
    words = ["the", "quick", "fox", "##es", "##er", "model", "##ed", "你", "好", "\u2581", "##\u2581", "[unused0]"]
    pieces = [*special.split(), *words, *string.punctuation, *letters, *(f"##{letter}" for letter in letters)]
    return {piece: index for index, piece in enumerate(pieces)}


@functools.cache
def _sentencepiece_model():
    written, lines = io.BytesIO(), [*checkpoints.TRAINING_TEXT.split(". "), *TEXTS, QUERY]
    options = {"vocab_size": 100, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=written, character_coverage=1.0, **options)
    return written.getvalue()


def _byte_level(model_type):
    document = json.loads(checkpoints._tokenizer().backend_tokenizer.to_str())
    vocab, merges = document["model"]["vocab"], [tuple(merge) for merge in document["model"]["merges"]]
    if model_type == "roberta":
        names = dict(zip(checkpoints.SPECIAL_TOKENS, ("<s>", "<pad>", "</s>"), strict=True))
        return transformers.RobertaTokenizer({names.get(text, text): index for text, index in vocab.items()}, merges)
    backend, (first, pad, last) = Tokenizer.from_str(json.dumps(document)), checkpoints.SPECIAL_TOKENS
    backend.add_tokens(["yes", "no"] if model_type == "qwen3" else [])
    single = f"$A {last}" if model_type == "qwen3" else f"{first} $A {last}"
    backend.post_processor = processors.TemplateProcessing(single, f"{single} $B {last}", [(first, 0), (last, 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=first, eos_token=last, pad_token=pad
    )
