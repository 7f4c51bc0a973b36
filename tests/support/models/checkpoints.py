"""Tiny random checkpoints, as transformers saves them, and transformers as their oracle.

Without torch, a Llama is written with NumPy, and a test that needs more is skipped.
"""

import functools
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 320
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRAINING_TEXT = (
    "Once upon a time there was a small model that lived in a folder. Hello, said the user, and the assistant "
    "answered with the next token. The quick brown fox jumps over the lazy dog, then the other foxes follow."
)
SIZES = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neox": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    },
}

transformers.logging.disable_progress_bar()


def tiny_checkpoint(folder, model_type="llama", *, seed=0, dtype="float32", **config):
    """Save a random model and a byte-level tokenizer with a chat template. `config` overrides `SIZES`.

    A model type that is not in `SIZES` has all of its sizes in `config`.
    """
    settings = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0, **SIZES.get(model_type, {}), **config}
    if (model_type, dtype) == ("llama", "float32") and not find_spec("torch"):
        return numpy_llama(folder, seed, **config)
    torch = pytest.importorskip("torch")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return save_tokenizer(folder)


def numpy_llama(folder, seed=0, **settings):
    """Its weights are drawn as in `randomize`, but from another generator."""
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **ids | SIZES["llama"] | settings)
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        **{"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)},
    }
    shapes = {f"model.layers.{at}.{name}": layer[name] for at in range(config.num_hidden_layers) for name in layer}
    tables = ["model.embed_tokens", *([] if config.tie_word_embeddings else ["lm_head"])]
    shapes |= {"model.norm": (width,), **dict.fromkeys(tables, (config.vocab_size, width))}
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        noise = rng.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = noise * 1.5 / width**0.5 if len(shape) > 1 else 1 + noise * 0.3
    config.save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"))
    return save_tokenizer(folder)


def save_tokenizer(folder):
    _tokenizer().save_pretrained(folder)
    return Path(folder)


def reference_model(folder):
    torch = pytest.importorskip("torch")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(folder, token_ids):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return reference_model(folder)(torch.tensor([list(token_ids)])).logits[0].numpy()


def randomize(model, seed):
    """transformers starts with tiny matrices, unit norms and zero biases, which would hide most mistakes."""
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.detach().copy_(noise * 1.5 / model.config.hidden_size**0.5)
        elif name.endswith("bias"):
            parameter.detach().copy_(noise * 0.2)
        else:
            parameter.detach().copy_(1 + noise * 0.3)


@functools.cache
def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL_TOKENS[0],
        eos_token=SPECIAL_TOKENS[0],
        chat_template=CHAT_TEMPLATE,
    )
