"""Token ids to replies.

ids -> Lexer -> symbols -> Cursor -> Reader (with the format's syntax) -> Transcript -> events
"""
