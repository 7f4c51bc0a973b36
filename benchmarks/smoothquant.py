"""The KL divergence of int8 files with and without SmoothQuant, as docs/performance.md reports it."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import nspeed

LENGTH = 512


def log_probabilities(path, windows, threads):
    with nspeed.load(path, threads=threads) as model:
        for window in windows:
            yield log_softmax(model.logits(window), axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="An unquantized file.")
    parser.add_argument("--calib", required=True)
    parser.add_argument("--test", required=True, type=Path)
    parser.add_argument("--calib_iters", type=int, default=4)
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--modes", nargs="+", default=["per_tensor", "static"])
    parser.add_argument("--alphas", nargs="+", default=["none", "0.5", "auto"], help="Also blockwise.")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    with nspeed.load(args.model, threads=args.threads) as model:
        ids = model.tokenizer.encode(args.test.read_text()[: 20 * LENGTH * args.chunks])
    windows = [ids[start : start + LENGTH] for start in range(0, args.chunks * LENGTH, LENGTH)]
    exact = list(log_probabilities(args.model, windows, args.threads))
    text = {"calib": args.calib, "calib_iters": args.calib_iters, "calib_len": LENGTH}
    with tempfile.TemporaryDirectory() as folder:
        for mode in args.modes:
            for alpha in args.alphas:
                options = {"method": "smoothquant", "alpha": alpha, **text}
                if alpha == "none":
                    options = {"method": "rtn", **(text if mode.startswith("static") else {})}
                elif alpha == "blockwise":
                    options |= {"alpha": "auto", "enable_blockwise_loss": True}
                path = Path(folder, "int8.gguf")
                nspeed.quantize_model(
                    args.model, path, weight_dtype="int8", act_quant_mode=mode, threads=args.threads, **options
                )
                pairs = zip(exact, log_probabilities(path, windows, args.threads), strict=True)
                divergence = np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs])
                print(f"{mode:24} alpha {alpha:10} KL {divergence:.4f}", flush=True)


if __name__ == "__main__":
    main()
