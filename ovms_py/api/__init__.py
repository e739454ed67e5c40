"""The HTTP API: one thin adapter for each protocol, on plumbing that they share."""
