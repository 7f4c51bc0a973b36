"""The GGUF container: its header, metadata, reader and writer."""
