"""Measures speed, for ns-bench."""
