"""Reads the files of a checkpoint."""
