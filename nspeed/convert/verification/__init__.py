"""Compares a converted file with what the checkpoint gives in its own libraries."""
