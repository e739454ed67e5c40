"""The server's own speculative decoding, which needs no draft model: draft tokens come from the request itself.

Unlike the engine's prompt lookup, it costs nothing under load, rules out no kind of request, and leaves the reply in
the prefix cache for the next turn.
"""
