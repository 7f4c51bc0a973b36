"""Speech to text with an encoder that hears a window of sound at a time, as Whisper does."""
