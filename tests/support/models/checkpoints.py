"""Tiny random checkpoints, as transformers saves them, and transformers as their oracle."""

import functools
from pathlib import Path

import torch
import transformers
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
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model, seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    _tokenizer().save_pretrained(folder)
    return Path(folder)


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(folder, token_ids):
    with torch.no_grad():
        return reference_model(folder)(torch.tensor([list(token_ids)])).logits[0].numpy()


@torch.no_grad()
def randomize(model, seed):
    """transformers starts with tiny matrices, unit norms and zero biases, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * 1.5 / model.config.hidden_size**0.5)
        elif name.endswith("bias"):
            parameter.copy_(noise * 0.2)
        else:
            parameter.copy_(1 + noise * 0.3)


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
