"""Runs a model over calibration text, a layer at a time, and shows each matrix the inputs that it gets."""
