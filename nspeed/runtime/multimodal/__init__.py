"""Images and sounds in a prompt."""
