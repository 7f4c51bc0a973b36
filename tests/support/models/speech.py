"""Tiny random Whisper checkpoints whose windows last one second, and transformers as their oracle."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.models.checkpoints import randomize

RATE = 16000
_LANGUAGES = ["<|en|>", "<|de|>", "<|zh|>"]
_SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", *_LANGUAGES, "<|translate|>", "<|transcribe|>"]
_SPECIAL += ["<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
IDS = {text: number for number, text in enumerate(_SPECIAL, 256)}
END = IDS["<|endoftext|>"]


def tiny_whisper(folder, *, mels=80, multilingual=True, words=(), timestamps=51, **config):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(timestamps)] + list(words))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_SPECIAL[0]).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(mels, chunk_length=1).save_pretrained(folder)

    tokens = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": END + 1}
    sizes = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 80, "decoder_ffn_dim": 64}
    sizes |= {"encoder_attention_heads": 3, "decoder_attention_heads": 2, "num_mel_bins": mels}
    sizes |= {"max_source_positions": 50, "max_target_positions": 40, "vocab_size": backend.get_vocab_size()}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**tokens | sizes | config))
    randomize(model, 0)
    listed = {"lang_to_id": {text: IDS[text] for text in _LANGUAGES}, "forced_decoder_ids": [[1, None], [2, END + 6]]}
    listed["task_to_id"] = {task: IDS[f"<|{task}|>"] for task in ("translate", "transcribe")}
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        **listed if multilingual else {},
        is_multilingual=multilingual,
        no_timestamps_token_id=IDS["<|notimestamps|>"],
        prev_sot_token_id=IDS["<|startofprev|>"],
        suppress_tokens=[*range(0, 256, 3), *range(END + 1, IDS["<|notimestamps|>"])],
        begin_suppress_tokens=[220, END],
        max_initial_timestamp_index=10,
        max_length=40,
    )
    model.save_pretrained(folder)
    return folder


def babble(seconds, seed=0):
    """Tones and noise whose pitch and loudness keep changing."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    pitch, loudness = (np.repeat(random.uniform(size=count // 800 + 1), 800)[:count] for _ in range(2))
    sound = np.sin(np.cumsum(0.05 + pitch)) + random.normal(0, 0.05, count)
    return (0.5 * loudness**3 * sound).astype(np.float32)


class WhisperOracle:
    def __init__(self, name):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)

    def features(self, samples):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > self.extractor.n_samples else {}
        return self.extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features

    def logits(self, samples, ids):
        with torch.no_grad():
            return self.model(self.features(samples), decoder_input_ids=torch.tensor([ids])).logits[0].numpy()

    def generate(self, samples, **options):
        """The ids without the prompt and the EOS, and each segment's start, end and ids."""
        found = self.model.generate(self.features(samples), return_segments=True, **options)
        segments = [(float(one["start"]), float(one["end"]), one["tokens"].tolist()) for one in found["segments"][0]]
        return without_end(found["sequences"][0].tolist(), self.model.generation_config.eos_token_id), segments


def without_end(ids, end=END):
    return [token for token in ids if token != end]
