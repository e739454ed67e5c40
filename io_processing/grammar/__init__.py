"""Grammars for guided generation, in XGrammar's EBNF. `demand.build` is the way in.

XGrammar can read a JSON schema itself, but it allows endless whitespace, passes over many keywords in silence, and
writes nothing but JSON. So schemas are compiled here, and it is only given the rules.
"""
