"""The `ovms-py` command."""

import io
import sys
from collections.abc import Sequence

from ovms_py.errors import SetupError


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or tag may not fit the console's encoding
    try:
        # Imported here because each spawned worker imports this module again, and needs none of them.
        from ovms_py.cli import flags, logs, modes

        given = flags.parse(sys.argv[1:] if arguments is None else arguments)
        logs.configure(given.log_level, given.log_path)
        modes.run(given)
    except (SetupError, OSError) as error:
        sys.exit(f"ovms-py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
