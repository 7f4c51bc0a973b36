"""What a converted model must agree with: a transformers model, or a forward pass that transformers' search drives."""

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from support.models.checkpoints import reference_model


class CausalOracle:
    """A transformers decoder."""

    def __init__(self, reference, **generation):
        self.reference = reference.eval()
        self.generation = generation

    @classmethod
    def load(cls, folder):
        return cls(reference_model(folder))

    @torch.no_grad()
    def logits(self, ids):
        return self.reference(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def our_logits(self, model, ids):
        """The same logits, from a loaded nspeed model."""
        return model.logits(ids)

    def greedy(self, prompt, **options):
        return self._generate(prompt, **options).sequences[0, self._start(prompt) :].tolist()

    def beams(self, prompt, **options):
        """The new tokens of each returned sequence, and their scores."""
        output = self._generate(prompt, output_scores=True, **options)
        rows = zip(output.sequences[:, self._start(prompt) :], (output.beam_indices >= 0).sum(1), strict=True)
        return [row[:length].tolist() for row, length in rows], output.sequences_scores.tolist()

    def _start(self, prompt):
        return 1 if self.reference.config.is_encoder_decoder else len(prompt)

    def _generate(self, prompt, **options):
        ids = torch.tensor([prompt])
        options |= self.generation | {"do_sample": False, "return_dict_in_generate": True}
        return self.reference.generate(ids, attention_mask=torch.ones_like(ids), **options)


class ForwardOracle(CausalOracle):
    """`forward(ids, prompt_length)` gives a sequence's logits as [tokens, vocabulary]. Nothing is cached."""

    def __init__(self, forward, vocab_size, eos_token_id=0):
        config = transformers.PreTrainedConfig(vocab_size=vocab_size, eos_token_id=eos_token_id)
        super().__init__(_Forward(config, forward), use_cache=False, eos_token_id=eos_token_id)

    def logits(self, ids):
        self.reference.prompt_length = len(ids)
        return super().logits(ids)

    def _generate(self, prompt, **options):
        self.reference.prompt_length = len(prompt)
        return super()._generate(prompt, **options)


class _Forward(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, config, function):
        super().__init__(config)
        self.function = function
        self.prompt_length = 0
        self.anchor = torch.nn.Parameter(torch.zeros(1))  # `generate` asks a parameter for its device.

    def forward(self, input_ids, attention_mask=None, **_):
        rows = [torch.as_tensor(self.function(ids.tolist(), self.prompt_length)) for ids in input_ids]
        return CausalLMOutput(logits=torch.stack(rows).float())
