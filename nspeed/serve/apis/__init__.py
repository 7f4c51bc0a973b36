"""One module for each API. It turns a body into a `TextRequest`, and the events of the reply into its documents."""
