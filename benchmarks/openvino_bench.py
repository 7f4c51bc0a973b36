"""Time OpenVINO GenAI for compare.py, or write a model's logits for divergence.py. It does not import nspeed.

Run it with the Python of an environment that has openvino-genai. With optimum-intel[nncf], this makes a model:

    CI=true optimum-cli export openvino -m CHECKPOINT --weight-format int4 --group-size 128 --ratio 1 --sym FOLDER
    python benchmarks/openvino_bench.py -m FOLDER -t 2 --passes 512,0 1,64

A pass is one call of `generate` on fresh random tokens. Its prefill ends with the first token, and its decode is the
steps after that. The rates are printed as JSON. The default settings are the fastest that we found, not OpenVINO's own.
With AVX2, it decodes faster from symmetric weights.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np


def prompt_and_steps(text: str) -> tuple[int, int]:
    prompt, steps = map(int, text.split(","))
    if prompt < 1 or steps < 0:
        raise ValueError(text)
    return prompt, steps


def properties(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": args.threads,
        "INFERENCE_PRECISION_HINT": args.precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": args.activation_group,
        "KV_CACHE_PRECISION": args.kv_cache,
    }


def time_passes(args: argparse.Namespace) -> list[dict[str, float | None]]:
    from openvino import Tensor
    from openvino_genai import GenerationConfig, LLMPipeline

    vocabulary = json.loads((args.model / "config.json").read_bytes())["vocab_size"]
    pipeline = LLMPipeline(args.model, "CPU", ATTENTION_BACKEND=args.attention, **properties(args))
    rates = []
    for prompt, steps in args.passes:
        ids = np.random.default_rng().integers(vocabulary, size=(1, prompt))
        config = GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        metrics = pipeline.generate(Tensor(ids), config).perf_metrics
        counted = metrics.get_num_input_tokens(), metrics.get_num_generated_tokens()
        if counted != (prompt, steps + 1):
            sys.exit(f"Error: OpenVINO counted {counted} tokens in and out, in place of {prompt, steps + 1}.")
        decode = 1000 / metrics.get_tpot().mean if steps else None
        rates.append({"prefill": 1000 * prompt / metrics.get_ttft().mean, "decode": decode})
    return rates


def write_logits(args: argparse.Namespace) -> None:
    """GenAI gives no logits, so the runtime under it runs the same model with the same properties."""
    from openvino import Core

    model = Core().compile_model(args.model / "openvino_model.xml", "CPU", properties(args))
    request, halves = model.create_infer_request(), []
    for window in json.load(sys.stdin):
        ids = np.array([window[:-1]])
        request.reset_state()
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        logits = request.infer({**inputs, "beam_idx": np.zeros(1, np.int32)})["logits"]
        halves.append(logits[0, len(window) // 2 :].copy())
    np.save(args.logits, halves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", type=Path, required=True, help="an exported folder")
    parser.add_argument("-t", "--threads", type=int, required=True)
    parser.add_argument("--precision", default="f32", help="of the arithmetic (default: f32)")
    parser.add_argument("--activation_group", default="128", help="inputs that share an int8 scale (default: 128)")
    parser.add_argument("--kv_cache", default="u8", help="the KV cache's type (default: u8)")
    parser.add_argument("--attention", choices=("PA", "SDPA"), default="PA", help="GenAI's backend (default: PA)")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--passes", nargs="+", type=prompt_and_steps, metavar="PROMPT,STEPS")
    task.add_argument("--logits", type=Path, help="gets the second halves of the windows that stdin lists as JSON")
    args = parser.parse_args()
    if not (args.model / "openvino_model.xml").is_file():
        parser.error(f"{args.model} has no openvino_model.xml: name the folder of an exported model")
    os.environ["CI"] = "true"  # This turns OpenVINO's telemetry off, if it is set before the import.
    if args.passes:
        print(json.dumps(time_passes(args)))
    else:
        write_logits(args)


if __name__ == "__main__":
    main()
