"""One thin click command per file: parse, call the API, print."""
