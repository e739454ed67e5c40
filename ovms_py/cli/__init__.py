"""The `ovms-py` command."""

import io
import os
import sys
from collections.abc import Sequence

from ovms_py.cli.terminal import printable
from ovms_py.errors import SetupError


def main(arguments: Sequence[str] | None = None) -> None:
    _prepare_streams()
    try:
        # Imported here because each spawned worker imports this module again, and needs none of them.
        from ovms_py.cli import flags, logs, modes, verbs

        arguments = sys.argv[1:] if arguments is None else arguments
        if verbs.are_meant(arguments):
            verbs.run(arguments)
        else:
            given = flags.parse(arguments)
            logs.configure(given.log_level, given.log_path)
            modes.run(given)
    except (SetupError, OSError) as error:
        sys.exit(printable(f"ovms-py: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _prepare_streams() -> None:
    # Windows gives a file or a pipe the local code page, which has no letters but those of one language.
    encoding = "utf-8" if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING") else None
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # under pythonw.exe, or a service manager that gives no console
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")  # a name or tag may not fit it
