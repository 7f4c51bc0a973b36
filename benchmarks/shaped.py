"""Write a model of a config's shape with random weights, plainly rounded, for ns-bench and llama-bench.

    python benchmarks/shaped.py config.json int4.gguf
    python benchmarks/shaped.py config.json q4_0.gguf --precision q4_0 --layers 4

Speed and memory do not depend on the weights' values, so this needs no checkpoint. The file has the text model alone,
and no tokenizer.
"""

import argparse
import json
import math
import zlib
from pathlib import Path

import numpy as np

from nspeed import ir
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import build_graph, tensor_map_for
from nspeed.convert.tensors import CheckpointTensor
from nspeed.formats.source import Floats, ModelSource
from nspeed.quantize.pipeline import QuantizeRequest, quantize

NOISE = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(np.float32)


def random_tensor(name: str, shape: tuple[int, ...]) -> CheckpointTensor:
    """Each tensor starts at another place in the noise, so that the routers differ and use all of their experts."""
    first = zlib.crc32(name.encode())
    mean = 1 if len(shape) == 1 and name.endswith(("weight", "scalar")) else 0

    def rows(start: int, stop: int) -> Floats:
        size = math.prod(shape[1:])
        at, count = (first + start * size) % len(NOISE), (stop - start) * size
        noise = NOISE if at + count <= len(NOISE) else np.resize(NOISE, at + count)
        return noise[at : at + count].reshape(stop - start, *shape[1:]) + mean

    return CheckpointTensor(shape, rows, lambda start, stop: rows(0, shape[0])[:, start:stop].T, "F32")


def shaped_model(config_file: Path, layers: int | None) -> ModelSource:
    whole = json.loads(config_file.read_bytes())
    text = whole.get("text_config", whole)
    text["tie_word_embeddings"] = whole.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    tensor_map = tensor_map_for(Config(text, str(config_file)))
    stored = {name: random_tensor(name, shape) for name, shape in tensor_map.published_shapes().items()}
    tensors = bind(tensor_map, stored)
    tensor_map.set_keys({"vocab_size": tensors["token_embd.weight"].shape[0]})
    metadata = {**tensor_map.metadata, "tokenizer.ggml.model": "none"}
    metadata[ir.GRAPH_KEY] = ir.to_json(build_graph(ModelSource(metadata, tensors)))
    return ModelSource(metadata, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a checkpoint's config.json")
    parser.add_argument("out_file", type=Path)
    parser.add_argument("--precision", help="as in ns-quantize (default: its default formats)")
    parser.add_argument("--head", help="the weight type of an untied head")
    parser.add_argument("--layers", type=int, help="keep only the first blocks")
    args = parser.parse_args()
    override = args.head and {"output": args.head}
    request = QuantizeRequest.of({"method": "rtn", "precision": args.precision, "override": override})
    quantize(shaped_model(args.config, args.layers), args.out_file, request.formats, options=request.options)


if __name__ == "__main__":
    main()
