"""Real coding agents against a real server."""
