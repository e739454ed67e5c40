"""The verbs, such as `ovms-py run MODEL`. They are the flags' code, with defaults for one person's machine."""

import os
from collections.abc import Sequence

from ovms_py.cli import logs
from ovms_py.cli.translate import REPOSITORY_VARIABLE
from ovms_py.cli.verbs import syntax


def are_meant(arguments: Sequence[str]) -> bool:
    if not arguments:
        return not os.environ.get(REPOSITORY_VARIABLE)  # OVMS then serves that repository's config.json
    return not arguments[0].startswith("-") and arguments[0] != "check"


def run(arguments: Sequence[str]) -> None:
    given = syntax.parse(arguments)
    logs.configure(given.log_level or "INFO", given.log_path, is_plain=given.verb != "serve")

    # Imported here, so that neither the flags nor the help wait for an HTTP client and a line editor.
    if given.verb == "run" and given.model:
        from ovms_py.cli.verbs import answer

        answer.run(given)
    else:
        from ovms_py.cli.verbs import manage

        manage.VERBS[given.verb](given)
