"""Answers a question from a folder of .txt and .md files: an embedder finds passages, and a reranker picks the best.

python examples/answer_from_folder.py FOLDER QUESTION [CHAT_MODEL]
"""

import sys
import textwrap
from pathlib import Path

import nspeed

if len(sys.argv) < 3:
    sys.exit(__doc__)
folder, question = Path(sys.argv[1]), sys.argv[2]
chat_model = sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-360M-Instruct"

files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".txt", ".md") and path.is_file())
passages = [
    (path, passage)
    for path in files
    for paragraph in path.read_text(encoding="utf-8-sig", errors="replace").split("\n\n")
    for passage in textwrap.wrap(paragraph, 800)
]
if not passages:
    sys.exit(f"{folder} has no .txt or .md file with text in it.")

# An app would make these vectors once, and keep them.
with nspeed.load("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = embedder.embed((text for _, text in passages), truncate=True)
    similarities = vectors @ embedder.embed(question)
candidates = [passages[index] for index in similarities.argsort()[::-1][:20]]

with nspeed.load("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = reranker.rerank(question, (text for _, text in candidates), truncate=True)
best = [candidates[index] for index in scores.argsort()[::-1][:3]]

notes = "\n\n".join(text for _, text in best)
chat = [{"role": "user", "content": f"{notes}\n\nAnswer from the text above, in one sentence: {question}"}]
with nspeed.load(chat_model) as model:
    print(model.generate(chat, max_new_tokens=100).text)
print("Sources:", ", ".join(dict.fromkeys(str(path) for path, _ in best)))
