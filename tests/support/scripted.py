"""Models that say what a test wants, as far as a constraint lets them."""

import functools
import json
import re
from pathlib import Path

import gguf
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

import nspeed
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.tokenizer.tokenizer import Tokenizer as OurTokenizer

EOS = "<|eos|>"
QUESTION = [{"role": "user", "content": "What now?"}]
_ROWS, _WIDTH = 768, 32
# Its tokens run across the borders of keys, values and tags, as those of real vocabularies do.
_TRAINING = [
    '{"name": "look", "arguments": {"city": "Oslo", "limit": 20, "tags": ["a", "b"]}}\n\n{"text": ""}, {"x": [1]}]',
    "[look(city='Oslo', limit=20), note(text=\"it\")] true false null True None",
    "<function=look>\n<parameter=city>\nOslo\n</parameter>\n</function>\n the thought is that",
]


def saying(tokenizer, text):
    """A logits processor with which a model wants to write the text, and then its EOS. It serves one prompt."""
    tokens, start = [*tokenizer.encode(text, False), tokenizer.eos_token_ids[0]], []

    def favour(ids, scores):
        start.append(len(ids))
        scores[tokens[min(len(ids) - start[0], len(tokens) - 1)]] += 1000

    return favour


def say(model, text, chat=QUESTION, **options):
    """The result of a chat whose model wants to write `text`."""
    most = len(model.tokenizer.encode(text, False)) + 40
    return model.generate(chat, logits_processor=saying(model.tokenizer, text), **{"max_new_tokens": most} | options)


def babbling(seed):
    """A logits processor that makes a model prefer tokens at random."""
    random = np.random.default_rng(seed)
    return lambda ids, scores: random.normal(size=len(scores))


@functools.cache
def _vocabulary():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    backend.train_from_iterator(_TRAINING, trainer)
    return backend.to_str()


def tags_of(template):
    """The tags that a model with this template would have as tokens: those that are special, and the others."""
    special = re.findall(r"<[|\uff5c][^<>\s{]+>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)
    others = re.findall(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>", template)
    return list(dict.fromkeys(special)), list(dict.fromkeys(others))


def blank_file(path: Path):
    """A Llama whose logits are all zero."""
    writer = gguf.GGUFWriter(path, "llama")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*alphabet, "ab", *(f"unused{index}" for index in range(_ROWS - len(alphabet) - 1))])
    writer.add_token_merges(["a b"])
    writer.add_context_length(16384)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor("token_embd.weight", np.zeros((_ROWS, _WIDTH), np.float32))
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(_WIDTH, np.float32))
    for matrix in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((_WIDTH, _WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_template(blank, template, tags=None, eos=(), response_template=None, vocabulary=None):
    """A model on the engine of `blank`, with a tokenizer that suits the template. `tags` are as from `tags_of`."""
    special, others = tags or tags_of(template)
    backend = Tokenizer.from_str(vocabulary or _vocabulary())
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in (EOS, "<|bos|>", *eos, *special)])
    backend.add_tokens([AddedToken(text, normalized=False) for text in others])
    metadata = {
        keys.TOKENIZER_JSON: backend.to_str(),
        keys.TOKENS: [""] * _ROWS,
        keys.CHAT_TEMPLATE: template,
        keys.SPECIAL_TOKENS: json.dumps({"bos_token": "<|bos|>", "eos_token": EOS}),
        keys.EOS_IDS: np.array([backend.token_to_id(text) for text in (EOS, *eos)], np.uint32),
    }
    if response_template:
        metadata[keys.RESPONSE_TEMPLATE] = json.dumps(response_template)
    return nspeed.Model(blank.path, blank.engine, OurTokenizer(metadata), {}, prefix_cache=False)


JSON_CALL = (
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
)
XML_CALL = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def chat_template(call=JSON_CALL, start="", thought=""):
    """It writes each `call`, a reply's `thought` before its text, and `start` at the end of a prompt."""
    return (
        "{% if tools %}<|turn|>tools: {{ tools | tojson }}<|eos|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:"
        + ("{% if m.reasoning_content %}" + thought + "{% endif %}" if thought else "")
        + ("{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}<|eos|>{% endfor %}")
        + ("{% if add_generation_prompt %}<|turn|>assistant:" + start + "{% endif %}")
    )


def tool(name="look", required=(), strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "Looks", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def called(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def prompt_of(model, chat=QUESTION, **options):
    return model.tokenizer.decode(model.generate(chat, max_new_tokens=0, **options).prompt_token_ids)
