"""Runs a chat template, which is a program from the model file, within limits of time and memory."""
