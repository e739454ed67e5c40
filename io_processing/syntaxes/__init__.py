"""The syntaxes of a call. Each reads, writes and constrains it in one file. A model family fills one in with tags."""

import sys

from io_processing.ebnf import characters, notation, quoting, rules
from io_processing.symbols import cursor, lexer
from io_processing.syntaxes.channels import Channels
from io_processing.syntaxes.gemma_object import GemmaObject
from io_processing.syntaxes.json_envelope import JsonEnvelope
from io_processing.syntaxes.name_json import NameJson
from io_processing.syntaxes.python_call import PythonCall
from io_processing.syntaxes.xml_parameters import XmlParameters

__all__ = ["Channels", "GemmaObject", "JsonEnvelope", "NameJson", "PythonCall", "XmlParameters"]

# Third parties' syntaxes import their tools by the paths of version 0.1.
_MOVED = {"output.cursor": cursor, "output.lexer": lexer, "grammar.rules": rules, "grammar.notation": notation}
_MOVED |= {"grammar.characters": characters, "grammar.strings": quoting}
sys.modules.update({f"io_processing.{path}": module for path, module in _MOVED.items()})
