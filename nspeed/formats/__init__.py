"""The model file and the weight formats."""
