"""Model files as llama.cpp's converter writes them, made here from a tiny checkpoint by the gguf package alone."""

import json
from functools import reduce

import gguf
import numpy as np

from support.conversion import convert
from support.models.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, reference_model
from support.weights.gguf_files import package_file

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2, "gpt_neox": gguf.MODEL_ARCH.GPTNEOX}


def foreign_file(path, checkpoint, *, store=None, edit=None, pre="gpt-2", **options):
    """`store(values)` gives a matrix's (data, ggml type), and `edit(writer)` comes last. `options` are the writer's."""
    model = reference_model(checkpoint)
    architecture = ARCHITECTURES[model.config.model_type]

    def fill(writer):
        _add_sizes(writer, model.config)
        add_vocabulary(writer, checkpoint, pre)
        for name, values in _tensors(model, architecture):
            data, kind = store(values) if store and values.ndim == 2 else (values, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        if edit:
            edit(writer)

    return package_file(path, fill, gguf.MODEL_ARCH_NAMES[architecture], **options)


def with_foreign_keys(path, checkpoint, keys, more_tensors=(), *, architecture=None, renames=()):
    """Our conversion without its graph, and with these of the architecture's keys. None takes one out.

    `architecture` is another name for it, and each of `renames` is a part of a tensor's name and what replaces it.
    """
    reader = gguf.GGUFReader(convert(checkpoint, text_only=True))
    ours = reader.fields["general.architecture"].contents()
    architecture = architecture or ours
    keys = {
        key if key.startswith(("tokenizer.", "nspeed.")) else f"{architecture}.{key}": value
        for key, value in keys.items()
    }

    def fill(writer):
        for name, field in reader.fields.items():
            key = architecture + name.removeprefix(ours) if name.startswith(f"{ours}.") else name
            if key not in keys and not key.startswith(("GGUF.", "nspeed.", "general.")):
                writer.add_key_value(
                    key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None
                )
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        for key, value in keys.items():
            if value is not None:
                add.get(type(value), writer.add_array)(key, value)
        for tensor in reader.tensors:
            writer.add_tensor(reduce(lambda name, pair: name.replace(*pair), renames, tensor.name), tensor.data)
        for name in more_tensors:
            writer.add_tensor(name, np.ones((4, 3, 2, 2), np.float32))

    return package_file(path, fill, architecture)


def stored_as(name):
    kind = gguf.GGMLQuantizationType[name]
    return lambda values: (gguf.quantize(values, kind), kind)


def add_vocabulary(writer, checkpoint, pre):
    model = json.loads((checkpoint / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    if pre:
        writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in SPECIAL_TOKENS else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_chat_template(CHAT_TEMPLATE)


def _add_sizes(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    head_dim = config.hidden_size // config.num_attention_heads
    if config.model_type == "llama":
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_rope_dimension_count(head_dim)
        writer.add_vocab_size(config.vocab_size)
    elif config.model_type == "gpt_neox":
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_rope_dimension_count(int(head_dim * config.rope_parameters["partial_rotary_factor"]))
        writer.add_parallel_residual(config.use_parallel_residual)
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)


def _tensors(model, architecture):
    config = model.config
    heads = config.num_attention_heads
    head_dim = config.hidden_size // heads
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # A tied head is not among them.
        values = parameter.detach().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        elif ".query_key_value." in name:
            values = values.reshape(heads, 3, head_dim, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)
        elif ".c_" in name:
            values = values.T
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), values
