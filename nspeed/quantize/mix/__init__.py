"""Mixed precision: gives each matrix the bits that it needs, within a budget of bytes."""
