"""Families with rope and, for the most part, a gated MLP."""

import functools

import torch
import transformers

from support.conversion import edit_config, edited_tensors, rename_tensors, replace_config
from support.models.checkpoints import SIZES, VOCAB_SIZE, randomize, save_tokenizer, tiny_checkpoint
from support.models.family_cases import Case
from support.models.oracles import CausalOracle

TINY = SIZES["llama"] | {"pad_token_id": None}
WINDOW = {"sliding_window": 8}
GEMMA = TINY | {"head_dim": 24, "query_pre_attn_scalar": 40} | WINDOW
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
# The prompt for generation stays below the original length, and the one for logits goes past it.
LONG_FACTORS = {"short_factor": [1, 1.1, 1.3, 1.5, 2, 2.2], "long_factor": [1.2, 2, 3, 5, 8, 13]}
LONG = {"original_max_position_embeddings": 40, "partial_rotary_factor": 0.75}


def case(model_type, variant="", *, publish=None, **config):
    return Case(model_type, variant, TINY | config, publish=publish)


def scaled_rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "factor": 4.0, "rope_theta": 500.0, **settings}}


def eager(folder):
    """transformers' default attention passes over the soft cap."""
    return CausalOracle(transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"))


def gemma3_in_old_keys(folder):
    scaling = {"rope_type": "linear", "factor": 8.0}
    ropes = {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": scaling}
    edit_config(folder, without=["rope_parameters", "layer_types"], sliding_window_pattern=3, **ropes)


def gemma3_with_vision(folder):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=GEMMA3 | {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "bos_token_id": 0},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    randomize(model.model.language_model, 0)
    model.save_pretrained(folder)
    save_tokenizer(folder)


def olmo3_in_old_keys(folder):
    scaling = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    edit_config(folder, without=["rope_parameters", "layer_types"], rope_theta=500000, rope_scaling=scaling)


def olmo3(variant, *, edit=lambda _: None, **config):
    return Case("olmo3", variant, write=lambda folder: edit(made_as("olmo3", **WINDOW | config)(folder)))


def query_scaling(beta, period, **settings):
    yarn = {"factor": 512 / period, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": period}
    return {"head_dim": 24} | scaled_rope("yarn", llama_4_scaling_beta=beta, **yarn | settings)


def mistral3(variant, *, tied, **text):
    def write(folder):
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.Mistral3Config(
            text_config=TINY | {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "bos_token_id": 0} | text,
            vision_config=vision | {"model_type": "pixtral", "image_size": 8, "patch_size": 4},
            tie_word_embeddings=tied,
        )
        model = transformers.Mistral3ForConditionalGeneration(config)
        randomize(model.model.language_model, 0)
        if not tied:
            torch.nn.init.normal_(model.lm_head.weight, std=0.2, generator=torch.Generator().manual_seed(1))
        model.save_pretrained(folder)
        save_tokenizer(folder)

    def oracle(folder):
        return CausalOracle(transformers.Mistral3ForConditionalGeneration.from_pretrained(folder))

    return Case("mistral3", variant, write=write, oracle=oracle)


def first_phi(model_type, folder):
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "Wqkv")] = torch.cat(parts)
    in_blocks = [("self_attn", "mixer"), ("dense", "out_proj"), ("input_layernorm", "ln")]
    outside = [("lm_head", "lm_head.linear"), ("model.final_layernorm", "lm_head.ln")]
    outside += [("model.embed_tokens", "transformer.embd.wte"), ("model.layers", "transformer.h")]
    rename_tensors(folder, *in_blocks, *outside)
    if model_type == "mixformer-sequential":
        shifted = (r"transformer.h.(\d)", lambda match: f"layers.{int(match[1]) + 1}")
        rename_tensors(folder, ("transformer.embd", "layers.0"), shifted, ("lm_head", "layers.3"))
    sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_head_kv": 2, "n_positions": 512}
    replace_config(folder, model_type=model_type, rotary_dim=8, activation_function="gelu_new", **sizes)


def stablelm_epoch(folder):
    without = ["layer_norm_eps", "partial_rotary_factor", "rope_parameters"]
    edit_config(folder, without=without, model_type="stablelm_epoch", norm_eps=0.01, rope_pct=0.5, rope_theta=10000)


def phi3_su(folder):
    edit_config(folder, without=["rope_parameters"], rope_scaling={"type": "su", **LONG_FACTORS}, **LONG)


def made_as(model_type, **config):
    return functools.partial(tiny_checkpoint, model_type=model_type, **TINY | config)


CASES = [
    case("llama"),
    case("llama", "biases", attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    case("llama", "linear", **scaled_rope("linear")),
    case(
        "llama",
        "3.1",
        **scaled_rope("llama3", low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=32),
    ),
    case("mistral", **WINDOW),
    case("mistral", "nemo", sliding_window=None, head_dim=24),
    case("ministral", head_dim=16, layer_types=["full_attention", "sliding_attention"], **WINDOW),
    case("qwen2", tie_word_embeddings=True, publish=functools.partial(edit_config, max_window_layers=0, **WINDOW)),
    case(
        "qwen2",
        "window",
        use_sliding_window=True,
        max_window_layers=1,
        publish=functools.partial(edit_config, without=["layer_types"]),
        **WINDOW,
    ),
    case("qwen2", "yarn", **scaled_rope("yarn", original_max_position_embeddings=128)),
    case("qwen3", head_dim=24),
    case("qwen3", "biases", head_dim=16, attention_bias=True, use_sliding_window=True, max_window_layers=1, **WINDOW),
    case("gemma", head_dim=24, num_key_value_heads=1, publish=functools.partial(edit_config, hidden_act="gelu")),
    Case(
        "gemma2",
        "",
        GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 7.0},
        oracle=eager,
        publish=functools.partial(edit_config, without=["layer_types"]),
    ),
    case(
        "gemma2",
        "no-caps",
        **GEMMA,
        tie_word_embeddings=False,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    ),
    case("gemma3_text", **GEMMA3, final_logit_softcapping=7.0),
    Case(
        "gemma3_text",
        "old-keys",
        write=lambda folder: gemma3_in_old_keys(made_as("gemma3_text", **GEMMA3, tie_word_embeddings=False)(folder)),
    ),
    Case("gemma3", write=gemma3_with_vision),
    Case(
        "gemma3",
        "flat-names",
        write=gemma3_with_vision,
        publish=lambda folder: rename_tensors(folder, ("^language_model.model", "language_model"), ("^", "model.")),
    ),
    case("phi", partial_rotary_factor=0.4),
    case("phi", "qk-norms", qk_layernorm=True, tie_word_embeddings=True),
    *(
        Case(name, write=made_as("phi"), publish=functools.partial(first_phi, name))
        for name in ("phi-msft", "mixformer-sequential")
    ),
    case("phi3", **WINDOW),
    case("phi3", "4-mini", tie_word_embeddings=True, rope_scaling={"type": "longrope", **LONG_FACTORS}, **LONG),
    case("phi3", "su", rope_scaling={"type": "longrope", **LONG_FACTORS}, publish=phi3_su, **LONG),
    case("stablelm"),
    case("stablelm", "12b", qk_layernorm=True, use_parallel_residual=True),
    Case(
        "stablelm_epoch",
        write=made_as("stablelm", use_qkv_bias=True, layer_norm_eps=0.01, partial_rotary_factor=0.5),
        publish=stablelm_epoch,
    ),
    case("glm", head_dim=16),
    case("glm", "edge", head_dim=16, attention_bias=False, partial_rotary_factor=1.0, tie_word_embeddings=True),
    case("glm4", head_dim=24),
    case("starcoder2", **WINDOW),
    case("starcoder2", "no-biases", use_bias=False, tie_word_embeddings=False),
    case("granite", embedding_multiplier=12.0, attention_multiplier=0.1, residual_multiplier=0.22, logits_scaling=2.0),
    case("smollm3", num_hidden_layers=4),
    case(
        "smollm3",
        "window",
        no_rope_layers=[0, 1],
        use_sliding_window=True,
        attention_bias=True,
        mlp_bias=True,
        **WINDOW,
    ),
    case("olmo2"),
    case("olmo2", "biases", attention_bias=True, head_dim=24, tie_word_embeddings=True, **scaled_rope("linear")),
    olmo3("", edit=olmo3_in_old_keys, num_hidden_layers=4),
    olmo3(
        "two-bases",
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
        },
    ),
    case("ministral3", **query_scaling(0.3, 16)),
    case("ministral3", "window", **query_scaling(0.5, 5, mscale=0.7, mscale_all_dim=1.3), **WINDOW),
    mistral3("", tied=True, model_type="ministral3", **query_scaling(0.3, 16)),
    mistral3("small", tied=False, model_type="mistral", head_dim=24, sliding_window=None),
]
