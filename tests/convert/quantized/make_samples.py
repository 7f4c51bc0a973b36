"""Remakes samples.npz: one layer of our random Llama as each library quantizes, stores and decodes it.

    python tests/convert/quantized/make_samples.py [--keep FOLDER] LIBRARY...

Each named library must be installed, and the other libraries' samples stay. `--keep` leaves the whole checkpoints in a
folder, each with all its decoded matrices.

These releases wrote the samples: AutoGPTQ 0.7.1, GPTQModel 7.7.0, AutoAWQ 0.2.9, IPEX 2.3.100, AutoRound 0.16.1, Model
Optimizer 0.49.0, bitsandbytes 0.50.2 and compressed-tensors 0.21.0. Its 0.12.2 wrote `actorder` by group, and 5 bits in
the older packing.

No library wrote these cases, so they are checked only against the layout, with the tests' own packer: families other
than Llama, `fp8`, `fbgemm_fp8`, GPTQModel's `dynamic`, AWQ's scales after an activation, and act-order in a legacy
state dict.
"""

import argparse
import importlib
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save

sys.path.append(str(Path(__file__).parents[2]))
from support.models.checkpoints import tiny_checkpoint

SAMPLES = Path(__file__).with_name("samples.npz")
LAYER = "model.layers.0.self_attn.v_proj"


def inner_module(name):
    """These packages no longer import beside today's torch and transformers, but their layers work."""
    root, *inner = name.split(".")[:-1]
    path = Path(sys.modules[root].__path__[0] if root in sys.modules else importlib.util.find_spec(root).origin)
    path = path if path.is_dir() else path.parent
    for depth in range(len(inner) + 1):
        package = sys.modules.setdefault(key := ".".join([root, *inner[:depth]]), types.ModuleType(key))
        package.__path__ = [str(path.joinpath(*inner[:depth]))]
    return importlib.import_module(name)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float16, **options})


def saved(folder, decoded):
    """The sample from a whole checkpoint."""
    np.savez(folder / "decoded.npz", **{name: matrix.detach().float().numpy() for name, matrix in decoded.items()})
    tensors = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    parts = {name.removeprefix(f"{LAYER}."): one for name, one in tensors.items() if name.startswith(f"{LAYER}.")}
    return json.loads((folder / "config.json").read_text())["quantization_config"], parts, decoded[LAYER]


def on_a_grid(bits, group, *, lowest=1, shuffled=False):
    """What a packer takes: a layer whose weights lie on the grid of its scales and zero points."""
    torch.manual_seed(bits)
    g_idx = (torch.randperm(64) if shuffled else torch.arange(64)) // group
    scales = ((torch.rand(32, 64 // group) + 1) / (2 << bits)).half()
    zeros = torch.randint(lowest, 1 << bits, scales.shape)
    zeros[3, 0], zeros[4, 0] = lowest, (1 << bits) - 1
    codes, linear = torch.randint(1 << bits, (32, 64)), torch.nn.Linear(64, 32, bias=False)
    linear.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx].float()
    return linear, scales, zeros, g_idx.int(), codes


def auto_gptq(base, out):
    kind = inner_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for bits, group in ((2, 16), (3, 32), (3, 64), (4, 16), (8, 32)):
        linear, scales, zeros, g_idx, _ = on_a_grid(bits, group, shuffled=True)
        layer = kind(bits, group, 64, 32, bias=False)
        layer.pack(linear, scales.float(), zeros.float(), g_idx)
        decoded, layer.scales = layer(torch.eye(64)).T.half(), layer.scales.half()
        config = {"quant_method": "gptq", "bits": bits, "group_size": group % 64 or -1, "desc_act": True, "sym": False}
        yield f"int{bits}-g{group}", config, layer.state_dict(), decoded


def gptqmodel(base, out):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as versions

    for bits, version in ((2, "gptq"), (3, "gptq"), (4, "gptq"), (8, "gptq"), (3, "gptq_v2"), (4, "gptq_v2")):
        linear, scales, zeros, g_idx, _ = on_a_grid(bits, 16, lowest=0, shuffled=True)
        config = QuantizeConfig(bits=bits, group_size=16, sym=False, desc_act=True, format=version)
        config.meta_set_versionable("quantizer", [f"gptqmodel:{sys.modules['gptqmodel'].__version__}"])
        layer = TorchLinear(bits, 16, sym=False, desc_act=True, in_features=64, out_features=32)
        layer.pack_original(linear, scales.float(), zeros.float(), g_idx)
        if version == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(layer, config)
        parts = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        if version == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.optimize = lambda *args, **options: None  # It would compile the decoder.
        layer.post_init()
        settings = json.loads(json.dumps(config.to_dict(), default=str))
        settings["meta"] = {"quantizer": settings["meta"]["quantizer"]}  # The rest has paths of this machine.
        yield f"int{bits}-{version}", settings, parts, layer.dequantize_weight().T


def autoawq(base, out):
    kind = inner_module("awq.modules.linear.gemm").WQLinear_GEMM
    linear, scales, zeros, *_ = on_a_grid(4, 32, lowest=0)
    layer = kind.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    decoded = inner_module("awq.utils.packing_utils").dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32)
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    yield "gemm", config, layer.state_dict(), decoded.T


def ipex(base, out):
    kind = inner_module("intel_extension_for_pytorch.quantization._GPTQ._gptq_utils").WeightOnlyLinear
    legacy = {"qweight": "packed_weight", "scales": "scale", "qzeros": "packed_zp"}
    for name in ("current", "current-sym", "current-act_order", "legacy", "legacy-sym"):
        _, scales, zeros, _, codes = on_a_grid(4, 16, lowest=0)
        symmetric, order = name.endswith("sym"), torch.randperm(64) if name.endswith("order") else None
        options = {"zp": not symmetric, "g_idx": order is not None, "use_optimum_format": name.startswith("current")}
        layer = kind(64, 32, 4, 16, **options)
        layer.pack(codes - 8 * symmetric, scales, None if symmetric else zeros, None, order)
        parts = {
            legacy[key] if name.startswith("legacy") else key: one.clone() for key, one in layer.state_dict().items()
        }
        yield name, None, parts, layer.recover()


def bitsandbytes(base, out):
    from bitsandbytes.functional import dequantize_4bit

    for kind, double, storage in (("nf4", False, "uint8"), ("nf4", True, "uint8"), ("fp4", True, "bfloat16")):
        name = f"{kind}-double" if double else kind
        options = {"quant_type": kind, "use_double_quant": double, "quant_storage": storage}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in options.items()})
        model = load(base, quantization_config=config, device_map="cpu")
        model.save_pretrained(out / name)
        weights = {path: one.weight for path, one in model.named_modules() if hasattr(one, "quant_state")}
        decoded = {path: dequantize_4bit(one.data, one.quant_state) for path, one in weights.items()}
        yield name, *saved(out / name, decoded)


def auto_round(base, out):
    from auto_round import AutoRound

    cases = {  # It chooses the packing: GPTQ's first version, AWQ's, GPTQ's second, and the first again.
        "sym": {"bits": 4, "sym": True},
        "asym": {"bits": 4, "sym": False},
        "asym-int2": {"bits": 2, "sym": False},
        "mixed": {"bits": 4, "layer_config": {LAYER: {"bits": 3}, "up_proj": {"bits": 8}}},
    }
    for name, options in cases.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        rounder = AutoRound(load(base), tokenizer, iters=0, group_size=32, disable_opt_rtn=True, **options)
        rounder.quantize_and_save(str(out / name), format="auto_round")
        folder = next((out / name).rglob("config.json")).parent
        config = transformers.AutoRoundConfig(backend="torch")
        layers = {
            path: one
            for path, one in load(folder, quantization_config=config).named_modules()
            if hasattr(one, "qweight")
        }
        widths = {path: 96 if path.endswith("down_proj") else 64 for path in layers}
        yield name, *saved(folder, {path: one(torch.eye(widths[path]).half()).T for path, one in layers.items()})


def _compressed(base, out, cases):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    torch.manual_seed(0)
    for name, (packing, weights) in cases.items():
        model, args = load(base, dtype=torch.bfloat16), quantization.QuantizationArgs(**weights)
        inputs = None if packing == "pack" else quantization.QuantizationArgs(type=args.type)
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args, input_activations=inputs)
        config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        quantization.apply_quantization_config(model, config)
        for layer in (one for one in model.modules() if hasattr(one, "weight_scale")):
            matrix, shape = layer.weight.data, layer.weight_scale.shape
            if hasattr(layer, "weight_g_idx"):
                order = torch.randperm(matrix.shape[1])
                matrix, layer.weight_g_idx.data = matrix[:, order], (order.argsort() // args.group_size).int()
            rows, columns = shape if len(shape) == 2 else (1, 1)
            blocks = matrix.reshape(rows, len(matrix) // rows, columns, -1)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            layer.weight_scale.data = scale.reshape(shape).bfloat16()
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = zero.reshape(shape)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.1)
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format=f"{packing}-quantized")
        compressor.compress_model(model)
        model.save_pretrained(out / name)
        compressor.update_config(out / name)
        compressor.decompress_model(model)
        decoded = {path: one.weight for path, one in model.named_modules() if hasattr(one, "weight_scale")}
        yield name, *saved(out / name, decoded)


def compressed_tensors(base, out):
    groups, block = {"strategy": "group", "group_size": 32}, {"strategy": "block", "block_structure": [16, 32]}
    cases = {
        "int4": ("pack", {"num_bits": 4, **groups}),
        "int3-asym": ("pack", {"num_bits": 3, "symmetric": False, **groups}),
        "int8-channel": ("int", {"strategy": "channel", "symmetric": False}),
        "fp8-tensor": ("float", {"type": "float", "strategy": "tensor"}),
        "fp8-block": ("float", {"type": "float", **block}),
    }
    return _compressed(base, out, cases)


def compressed_tensors_old(base, out):
    """For a release that has weight_g_idx, and keeps whole codes in each word."""
    groups = {"strategy": "group", "group_size": 16}
    cases = {
        "int4-act_order": ("pack", {"num_bits": 4, "actorder": "group", **groups}),
        "int5": ("pack", {"num_bits": 5, **groups}),
    }
    return _compressed(base, out, cases)


def compressed_tensors_nvfp4(base, out):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = load_file(base / "model.safetensors")[f"{LAYER}.weight"].bfloat16()
    scheme = quantization.preset_name_to_scheme("NVFP4", ["Linear"])
    overall, groups = generate_gparam(weight.min(), weight.max()), weight.reshape(len(weight), -1, 16)
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
    state = {"weight": weight, "weight_scale": scale, "weight_global_scale": overall}
    parts = NVFP4PackedCompressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format="nvfp4-pack-quantized")
    yield "layer", config.model_dump(mode="json"), parts, NVFP4PackedCompressor.decompress(parts, scheme)["weight"]


def modelopt(base, out):
    """Its tensor classes pack and decode. The parts have the names that its exporter gives them."""
    weight = load_file(base / "model.safetensors")[f"{LAYER}.weight"].bfloat16()
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def config(algorithm):
        return convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm, "group_size": 16}})

    packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
    parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    yield "nvfp4", config("NVFP4"), parts, packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
    for name, algorithm, axis in (("fp8-tensor", "FP8", None), ("fp8-channel", "FP8_PER_CHANNEL_PER_TOKEN", 0)):
        packed, scale = FP8QTensor.quantize(weight.float(), axis=axis)
        parts = {"weight": packed._quantized_data, "weight_scale": scale.squeeze()}
        yield name, config(algorithm), parts, packed.dequantize(scale=scale)


def main():
    writers = (
        auto_gptq,
        gptqmodel,
        autoawq,
        ipex,
        bitsandbytes,
        auto_round,
        compressed_tensors,
        compressed_tensors_old,
        compressed_tensors_nvfp4,
        modelopt,
    )
    libraries = {writer.__name__: writer for writer in writers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=libraries)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        base = tiny_checkpoint(Path(scratch, "base"), dtype="float16")
        for library in options.libraries:
            samples = dict(np.load(SAMPLES)) if SAMPLES.exists() else {}
            samples = {name: data for name, data in samples.items() if not name.startswith(f"{library}.")}
            for name, config, parts, decoded in libraries[library](base, (options.keep or Path(scratch)) / library):
                tensors = {key: one.detach().contiguous().clone() for key, one in {**parts, "decoded": decoded}.items()}
                samples[f"{library}.{name}"] = np.frombuffer(save(tensors, {"config": json.dumps(config)}), np.uint8)
            np.savez_compressed(SAMPLES, **samples)


if __name__ == "__main__":
    main()
