"""The pre-flight's own process. It builds grammars, and runs them on a model that does nothing."""

import re
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from io_processing.grammar.constraints import Unenforceable
from io_processing.grammar.demand import Demand, build


@dataclass(frozen=True)
class Build:
    demand: Demand
    allowance: int | None


@dataclass(frozen=True)
class Rejection:
    reason: str


_TOO_SLOW = Rejection("it is too costly to enforce: its grammar would slow every token of every reply")


def run_trials(connection: Connection, model: Path) -> None:
    """Answers a Build with a Grammar or a Fault, and its start and a grammar's text with None or a Rejection."""
    # The HTTP process is not to load OpenVINO for this.
    from ovms_py.engine.genai.grammars import BlankModel, CompiledGrammars, load_tokenizer

    try:
        tokenizer = load_tokenizer(model)
        blank, compiled = BlankModel(tokenizer), CompiledGrammars(tokenizer, keep=32)
    except RuntimeError as error:
        connection.send(Rejection(_gist(error)))
        return
    connection.send(None)
    while True:
        task = connection.recv()
        try:
            if isinstance(task, Build):
                connection.send(build(task.demand, task.allowance))
            else:
                compiled.make_room(task)
                connection.send(None if blank.follows_quickly(task) else _TOO_SLOW)
        except Unenforceable as error:
            connection.send(error.fault)
        except (RuntimeError, ValueError) as error:
            connection.send(Rejection(f"the engine rejects it: {_gist(error)}"))


def _gist(error: Exception) -> str:
    """Without the places in the C++ source, and in a text that the client never saw."""
    last_line = str(error).strip().rpartition("\n")[2]
    return re.sub(r".*\.(?:cc|cpp|h):\d+: | at line \d+, column \d+", "", last_line).rstrip(". ")
