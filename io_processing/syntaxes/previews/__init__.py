"""Following a call's arguments while the model writes them, so that they can be streamed."""
