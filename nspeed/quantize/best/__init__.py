"""The method best: GPTQ after input transforms, with mixed precision by each matrix's measured sensitivity."""
