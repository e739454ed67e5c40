"""Compile a grammar for each distinct tool schema of BFCL, as its harness sends it. Exits 1 if one is refused."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from io_processing import Tool
from io_processing.formats import find_family
from io_processing.grammar.demand import Demand, Markup
from io_processing.syntaxes import Channels
from ovms_py.errors import InvalidRequest
from ovms_py.text.grammar.guide import checked
from ovms_py.text.grammar.preflight import Preflight
from scripts.accuracy.environment import PYTHON, load_cases
from scripts.support.command import ScriptError, argument_parser, run
from scripts.support.tested_models import model_folder

# Runs in the harness's environment. The memory and web-search categories have their tools only in these files.
_SHARED_TOOLS = """
import json
from bfcl_eval.constants.enums import ModelStyle
from bfcl_eval.constants.eval_config import MULTI_TURN_FUNC_DOC_PATH
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
from bfcl_eval.model_handler.utils import convert_to_tool
lines = [line for file in MULTI_TURN_FUNC_DOC_PATH.glob("*.json") for line in file.read_bytes().splitlines() if line]
functions = [json.loads(line) for line in lines]
print(json.dumps(convert_to_tool(functions, GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS)))
"""


def distinct_tools() -> list[Tool]:
    tools = [tool for case in load_cases("non_live,live,multi_turn") for tool in case.tools]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"BFCL_PROJECT_ROOT": folder}
        tools += json.loads(subprocess.check_output([PYTHON, "-c", _SHARED_TOOLS], env=environment))
    functions = (tool["function"] for tool in tools)
    by_schema = {json.dumps(function["parameters"]): function for function in functions}
    return [Tool(function["name"], parameters=function["parameters"]) for _, function in sorted(by_schema.items())]


async def check(tools: list[Tool], model: Path, tool_parser: str) -> Counter[str]:
    syntax = find_family(tool_parser).syntax
    markup = Markup(channels=syntax) if isinstance(syntax, Channels) else Markup([syntax])
    outcomes, reasons = Counter(exact=0, loosened=0, refused=0), Counter[str]()
    preflight = Preflight(model)
    try:
        for done, tool in enumerate(tools, 1):
            try:
                grammar = await checked(preflight, Demand(markup, [tool], must_call=True))
            except InvalidRequest as error:
                outcomes["refused"] += 1
                print(error.message)
            else:
                outcomes["loosened" if grammar.loosened else "exact"] += 1
                reasons.update(str(fault.path[-1]) if fault.path else "the whole schema" for fault in grammar.loosened)
            if sys.stderr.isatty() or done % 100 == 0:
                print(f"{done} of {len(tools)}", end="\r", file=sys.stderr)
    finally:
        await preflight.aclose()
    print(f"{len(tools)} schemas:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    print(
        "Constraints left out:", ", ".join(f"{count} {keyword}" for keyword, count in reasons.most_common()) or "none"
    )
    return outcomes


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check schemas", __doc__)
    parser.add_argument("--model", default="small", help="whose vocabulary to compile for: a folder or a repository")
    parser.add_argument("--tool_parser", default="hermes3")
    flags = parser.parse_args(argv)
    logging.disable(logging.WARNING)
    try:
        outcomes = asyncio.run(check(distinct_tools(), model_folder(flags.model), flags.tool_parser))
    except ValueError as error:
        raise ScriptError(str(error)) from error
    return 1 if outcomes["refused"] else 0


if __name__ == "__main__":
    run(main)
