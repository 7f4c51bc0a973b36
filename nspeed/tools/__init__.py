"""Measures and describes models."""
