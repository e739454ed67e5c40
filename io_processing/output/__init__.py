"""Token ids to replies.

ids -> Lexer -> symbols -> Cursor -> Reader (with the format's syntax) -> Transcript -> events
"""

from io_processing.output.decoder import TextDecoder

__all__ = ["TextDecoder"]
