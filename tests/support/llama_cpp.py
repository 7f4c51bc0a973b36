"""Compares llama.cpp's predictions for a model file with ours."""

import numpy as np
import torch

import nspeed
from support.models.checkpoints import TRAINING_TEXT


def llama_log_probabilities(llama, model, folder):
    """One window's tokens, and what llama-perplexity predicts after each of its second half but the last."""
    text, saved = folder / "text.txt", folder / "logits.bin"
    text.write_text(TRAINING_TEXT * 3)
    window = ["-c", 64, "-b", 64, "--chunks", 1, "-t", 1]
    llama("perplexity", "-m", model, "-f", text, *window, "--kl-divergence-base", saved)
    size, vocabulary, _ = np.fromfile(saved, np.int32, 3, offset=8)
    row = np.dtype([("scale", np.float32), ("lowest", np.float32), ("steps", np.uint16, (vocabulary,))])
    rows = np.fromfile(saved, row, offset=20 + 4 * size)
    tokens = np.fromfile(saved, np.int32, size, offset=20).tolist()
    return tokens, rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"]


def assert_same_predictions(llama, path, folder, most):
    """`most` bounds the spread of the differences, as a share of the spread of the log-probabilities."""
    tokens, theirs = llama_log_probabilities(llama, path, folder)
    with nspeed.load(path, threads=1) as model:
        assert tokens == model.tokenizer.encode(TRAINING_TEXT * 3)[:64]
        ours = torch.tensor(model.logits(tokens)).log_softmax(1)[32:-1].numpy()
    ours = np.maximum(ours, ours.max(1, keepdims=True) - 16)  # It saves no finer values.
    assert (theirs - ours).std() < most * ours.std()
