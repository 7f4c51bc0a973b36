"""Turns messages into a prompt through the model's chat template, which runs in a worker process."""
