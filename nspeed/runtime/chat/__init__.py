"""Turns messages into a prompt through the model's chat template."""
