"""An HTTP server with OpenAI's and Anthropic's APIs. It needs the extra `serve`, so nothing is imported here."""
