"""Labels several texts in one batch. The schema makes each answer valid JSON, whatever the model.

It needs the `constraints` extra.

python examples/classify_batch.py [MODEL]
"""

import json
import sys

import nspeed

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
reviews = ["I love it: the battery lasts for days.", "Terrible. It broke within a week."]
schema = {
    "type": "object",
    "properties": {"sentiment": {"enum": ["positive", "negative"]}},
    "required": ["sentiment"],
    "additionalProperties": False,
}
chats = [[{"role": "user", "content": f"Is this review positive or negative?\n\n{review}"}] for review in reviews]

with nspeed.load(name) as model:
    results = model.generate(chats, json_schema=schema)

for review, result in zip(reviews, results, strict=True):
    print(f"{json.loads(result.text)['sentiment']}: {review}")
