"""Write a model of Llama 2 7B's shape with random weights, rounded to plain int4 in groups of 128, for ns-bench.

    python benchmarks/shaped_7b.py 7b-int4-g128.gguf

Speed and memory do not depend on the weights' values, so this needs no download. The file has no tokenizer.
"""

import argparse
from pathlib import Path

import numpy as np

from nspeed import ir
from nspeed.convert.families import build_graph
from nspeed.formats.source import MetadataValue, ModelSource, Tensor
from nspeed.quantize.config import Settings
from nspeed.quantize.options import RTN
from nspeed.quantize.pipeline import quantize
from nspeed.utils.system import default_threads

LAYERS, WIDTH, INNER, HEADS, VOCABULARY, CONTEXT = 32, 4096, 11008, 32, 32000, 4096


def random_tensors() -> dict[str, Tensor]:
    noise = np.random.default_rng(0).normal(0, 0.02, (1009, INNER)).astype(np.float32)

    def matrix(rows: int, columns: int) -> Tensor:
        return Tensor((rows, columns), lambda start, stop: noise[np.arange(start, stop) % len(noise), :columns])

    norm = Tensor((WIDTH,), lambda start, stop: np.ones(stop - start, np.float32))
    block = {f"attn_{name}": matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    block |= {"ffn_gate": matrix(INNER, WIDTH), "ffn_up": matrix(INNER, WIDTH), "ffn_down": matrix(WIDTH, INNER)}
    block |= {"attn_norm": norm, "ffn_norm": norm}
    tensors = {"token_embd": matrix(VOCABULARY, WIDTH), "output_norm": norm, "output": matrix(VOCABULARY, WIDTH)}
    tensors |= {f"blk.{layer}.{name}": tensor for layer in range(LAYERS) for name, tensor in block.items()}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_file", type=Path)
    path = parser.parse_args().out_file
    metadata: dict[str, MetadataValue] = {
        "general.architecture": "llama",
        "llama.block_count": np.uint32(LAYERS),
        "llama.context_length": np.uint32(CONTEXT),
        "llama.embedding_length": np.uint32(WIDTH),
        "llama.attention.head_count": np.uint32(HEADS),
        "llama.attention.layer_norm_rms_epsilon": np.float32(1e-5),
    }
    tensors = random_tensors()
    metadata[ir.GRAPH_KEY] = ir.to_json(build_graph(ModelSource(metadata, tensors)))
    quantize(ModelSource(metadata, tensors), path, Settings(), options=RTN, threads=default_threads())


if __name__ == "__main__":
    main()
