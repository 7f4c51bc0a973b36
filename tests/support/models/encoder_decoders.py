"""Tiny random T5 checkpoints, and transformers as their oracle."""

import torch
import transformers

from support.models.checkpoints import VOCAB_SIZE, randomize, save_tokenizer
from support.models.oracles import CausalOracle

START = 1
SIZES = {"d_model": 64, "d_kv": 24, "d_ff": 96, "num_layers": 2, "num_heads": 3}


def write_t5(folder, *, own_head=False, **config):
    ids = {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "pad_token_id": START, "decoder_start_token_id": START}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**ids | SIZES | config))
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    randomize(model, 0)
    for name, parameter in model.named_parameters():
        # Scores are not divided by anything, so a trained T5 has small queries and large biases.
        parameter.data *= 0.1 if name.endswith(".q.weight") else 8 if "relative_attention_bias" in name else 1
    model.save_pretrained(folder)
    return save_tokenizer(folder)


class Seq2SeqOracle(CausalOracle):
    """The logits of some ids are those of a decoder that is made to answer them with their first part, reversed."""

    @classmethod
    def load(cls, folder):
        return cls(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32))

    def answer(self, ids):
        return [self.reference.config.decoder_start_token_id, *ids[-5::-1]]

    @torch.no_grad()
    def logits(self, ids):
        return self.reference(torch.tensor([ids]), decoder_input_ids=torch.tensor([self.answer(ids)])).logits[0].numpy()

    def our_logits(self, model, ids):
        return model.logits(ids, decoder_input_ids=self.answer(ids))
