"""The server's own speculative decoding, which needs no draft model: draft tokens come from the request itself.

Unlike the engine's prompt lookup, it costs nothing under load, rules out no kind of request, and leaves the reply in
the prefix cache for the next turn. `proposer.py` guesses the tokens. `widening.py` verifies them where the model has
the hooks, and `restarting.py` elsewhere.
"""
