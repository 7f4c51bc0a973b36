"""Text to measure a model on: plain text, JSON Lines, Parquet, or a data set on the hub."""

from nspeed.datasets.corpus import Corpus, Dataset

__all__ = ["Corpus", "Dataset"]
