"""A program in neural-speed's style, in which only the import of Model differs. It needs torch.

python examples/from_neural_speed.py [HUB_ID_OR_FOLDER]
"""

import sys

from transformers import AutoTokenizer, TextStreamer

from nspeed.compat import Model

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
input_ids = tokenizer("The lighthouse keeper", return_tensors="pt").input_ids

model = Model()
model.init(name, weight_dtype="int4", compute_dtype="int8")
model.generate(input_ids, streamer=TextStreamer(tokenizer), max_new_tokens=48)
