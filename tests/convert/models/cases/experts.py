"""Mixtures of experts, in their publishers' tensor names and in the joint tensors of transformers 5."""

import functools

import torch
import transformers

from support.conversion import edit_config, edited_tensors
from support.models.checkpoints import SIZES, VOCAB_SIZE, randomize, save_tokenizer
from support.models.family_cases import Case

TINY = SIZES["llama"] | {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = MIXTRAL | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN2 = QWEN | {"shared_expert_intermediate_size": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
}
GROUPS = {"n_group": 4, "topk_group": 2}
OLMOE = {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32, "pad_token_id": None}
GLM = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
GLM_FLASH = {key: value for key, value in DEEPSEEK.items() if key != "first_k_dense_replace"}
LFM2_MOE = QWEN | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "pad_token_id": None}
GPT_OSS = MIXTRAL | {"head_dim": 16, "sliding_window": 8, "intermediate_size": 32}
GPT_OSS_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
FP8_BLOCK = (16, 24)


def yarn(mscale, mscale_all_dim):
    settings = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
    return {"rope_parameters": settings | {"mscale": mscale, "mscale_all_dim": mscale_all_dim}}


def write(folder, model_type, config, joint=False):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **config))
    randomize(model, 0)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2, generator=torch.Generator().manual_seed(1))
    if model_type == "gpt_oss":  # Large enough for the clamps to matter.
        for layer in model.model.layers:
            layer.mlp.experts.gate_up_proj.data *= 2
            layer.mlp.experts.down_proj.data /= 8
    model.save_pretrained(folder, save_original_format=not joint)
    save_tokenizer(folder)


def case(model_type, variant, config, *, joint=False, **options):
    writer = functools.partial(write, model_type=model_type, config=TINY | config, joint=joint)
    return Case(model_type, variant, write=writer, **options)


def mtp_case(model_type, config, variant=""):
    """As published: a third block, with a few more tensors, is the multi-token prediction layer."""

    def write_with_mtp(folder):
        write(folder, model_type, TINY | config | {"num_hidden_layers": 3})
        with edited_tensors(folder) as tensors:
            tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
            for name in ("embed_tokens", "shared_head.head"):
                tensors[f"model.layers.2.{name}.weight"] = tensors["lm_head.weight"].clone()
            for name in ("enorm", "hnorm", "shared_head.norm"):
                tensors[f"model.layers.2.{name}.weight"] = torch.ones(64)
        layers = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
        edit_config(folder, without=["mlp_layer_types"], **layers)

    return Case(model_type, variant, write=write_with_mtp)


def fp8_blocks(weight):
    """The codes, their scales, and the values that those stand for."""
    (rows, columns), (height, width) = weight.shape[-2:], FP8_BLOCK
    blocks = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = blocks.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    whole = [x.flatten(-2).flatten(-3, -2)[..., :rows, :columns].contiguous() for x in (codes, codes.float() * scales)]
    return whole[0], scales.squeeze(-1).squeeze(-2).contiguous(), whole[1]


def fp8_case(model_type, config, *, joint=False):
    """The oracle loads the values as floats, and only then do the codes and scales take their place."""
    plain, published = case(model_type, "", config, joint=joint), {}

    def write_rounded(folder):
        plain.write(folder)
        with edited_tensors(folder) as tensors:
            for name in [name for name in tensors if "_proj" in name]:
                published[name], published[f"{name}_scale_inv"], tensors[name] = fp8_blocks(tensors[name])

    def publish(folder):
        with edited_tensors(folder) as tensors:
            tensors |= published
            if model_type == "deepseek_v3":
                tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
        edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK})

    return Case(model_type, "fp8", write=write_rounded, publish=publish)


CASES = [
    case("mixtral", "", MIXTRAL),
    case("mixtral", "joint-window", MIXTRAL | {"sliding_window": 8, "intermediate_size": 72}, joint=True),
    case("granitemoe", "", GRANITE | {"tie_word_embeddings": True}),
    case("granitemoe", "joint", GRANITE | {"attention_bias": True}, joint=True),
    case("qwen2_moe", "", QWEN2),
    case("qwen2_moe", "joint-mixed", QWEN2 | WINDOW | {"mlp_only_layers": [1], "norm_topk_prob": True}, joint=True),
    case("qwen3_moe", "", QWEN | {"head_dim": 24, "norm_topk_prob": True}),
    fp8_case("qwen3_moe", QWEN | WINDOW | {"decoder_sparse_step": 2, "moe_intermediate_size": 40}, joint=True),
    case("deepseek_v2", "", DEEPSEEK | GROUPS | yarn(0.707, 0.707) | {"topk_method": "group_limited_greedy"}),
    case("deepseek_v2", "ungrouped", DEEPSEEK | yarn(0.707, 0.707)),
    case("deepseek_v2", "lite", DEEPSEEK | {"q_lora_rank": None}),
    case("deepseek_v3", "", DEEPSEEK | GROUPS | yarn(1.0, 1.0)),
    case("deepseek_v3", "joint", DEEPSEEK | GROUPS | yarn(1.0, 0.5) | {"attention_bias": True}, joint=True),
    mtp_case("deepseek_v3", DEEPSEEK | GROUPS | yarn(1.0, 1.0), "mtp"),
    fp8_case("deepseek_v3", DEEPSEEK | GROUPS),
    case("olmoe", "", OLMOE | {"num_key_value_heads": 4}),
    case("olmoe", "joint", OLMOE | {"clip_qkv": 1.5, "norm_topk_prob": True, "attention_bias": True}, joint=True),
    mtp_case("glm4_moe", GLM | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True}),
    case(
        "glm4_moe",
        "joint",
        GLM
        | GROUPS
        | {
            "first_k_dense_replace": 0,
            "n_shared_experts": 2,
            "norm_topk_prob": False,
            "num_attention_heads": 6,
            "partial_rotary_factor": 0.8,
        },
        joint=True,
    ),
    mtp_case("glm4_moe_lite", GLM_FLASH),
    case(
        "glm4_moe_lite",
        "joint",
        GLM_FLASH | GROUPS | yarn(1.0, 0.5) | {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": None},
        joint=True,
    ),
    case("gpt_oss", "", GPT_OSS | {"rope_parameters": GPT_OSS_YARN | {"truncate": False}}),
    case("gpt_oss", "truncated", GPT_OSS | {"rope_parameters": GPT_OSS_YARN | {"truncate": True}}),
    case(
        "gpt_oss",
        "unusual",
        GPT_OSS
        | {"rope_parameters": GPT_OSS_YARN, "layer_types": ["full_attention", "sliding_attention"], "head_dim": 24}
        | {"swiglu_limit": 2.0, "swiglu_alpha": 0.8, "attention_bias": False, "tie_word_embeddings": True}
        | {"intermediate_size": 40, "hidden_act": "relu"},
    ),
    case("lfm2_moe", "", LFM2_MOE),
    case(
        "lfm2_moe",
        "joint",
        LFM2_MOE
        | {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
        joint=True,
    ),
]
