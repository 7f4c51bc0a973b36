"""Embedders and rerankers: `texts.py` turns texts into tokens, and `retriever.py` runs those."""
