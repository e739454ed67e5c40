"""The modules behind scripts/bfcl and scripts/benchmark."""


class MeasureError(Exception):
    """A run cannot go on. The message is for the person who started it."""
