"""What is asked of each file in tests/released. The release that wrote a file also gave the answers."""

import numpy as np

TOKENS = np.random.default_rng(0).integers(8, 256, 40).tolist()
IMAGE = np.random.default_rng(1).integers(0, 256, (37, 50, 3), np.uint8)
SOUND = (0.3 * np.sin(np.arange(14000) ** 1.3 / 50) + np.random.default_rng(2).normal(0, 0.05, 14000)).astype("f4")
_SHORT = {"max_new_tokens": 6, "min_new_tokens": 6, "logprobs": True}


def answers(name, model):
    """The last logits of a text, and the log-probabilities of a reply to each medium that the model takes."""
    if name == "whisper":
        return {"logits": model.logits([257, 258, *TOKENS[:6]], audio=SOUND)[-4:]}
    if name == "t5":
        return {"logits": model.logits(TOKENS, decoder_input_ids=[0, *TOKENS[:6]])[-4:]}
    found = {"logits": model.logits(TOKENS)[-4:]}
    if name in ("llava", "idefics3", "git", "maira2", "mllama", "phi4_multimodal"):
        found["image"] = model.generate("the fox", images=IMAGE, **_SHORT).logprobs
    if name == "phi4_multimodal":
        found["sound"] = model.generate("the fox", audio=SOUND, **_SHORT).logprobs
    return found
