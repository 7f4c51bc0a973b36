"""The chat page: its files, and the Markdown of its replies."""
