"""LoRA adapters: those that --lora merges into the weights, and those that are built into a model and stay apart."""
