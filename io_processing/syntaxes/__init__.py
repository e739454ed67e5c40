"""The syntaxes of a call. Each reads, writes and constrains it in one file. A model family fills one in with tags.

The files imported below are the syntaxes. The others are their shared parts:

    base, labels, slips                   the framing around a call, its name, and the mending of small mistakes
    literals, strings, parameter_types    the values of arguments
    previews/                             arguments that are streamed while the model still writes them
"""

from io_processing.syntaxes.channels import Channels
from io_processing.syntaxes.gemma_object import GemmaObject
from io_processing.syntaxes.json_envelope import JsonEnvelope
from io_processing.syntaxes.name_json import NameJson
from io_processing.syntaxes.python_call import PythonCall
from io_processing.syntaxes.xml_parameters import XmlParameters

__all__ = ["Channels", "GemmaObject", "JsonEnvelope", "NameJson", "PythonCall", "XmlParameters"]
