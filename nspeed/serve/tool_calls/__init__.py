"""Tool calls: their format, their grammar and their parser."""
