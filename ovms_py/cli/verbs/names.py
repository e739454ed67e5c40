"""Which model a person means."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ovms_py.cli.terminal import table
from ovms_py.errors import SetupError
from ovms_py.model_files.layout import gguf_tags, stored_ggufs
from ovms_py.repository.pull.sources import NoSuchModel, on_hub
from ovms_py.serving.suggestions import KNOWN, Machine, suggestions

SUGGESTED = [model.name for model in KNOWN]

_WITHOUT_ORGANISATION = re.compile(r"\w[\w.-]{0,99}(:[\w.-]{1,99})?")
# Parts of a name that people leave out, as Ollama's names do.
_USUAL_ENDING = re.compile(r"(-(instruct|it|int\d|fp16|ov|gguf))+$")


def tags(repository: Path, stored: Iterable[str]) -> dict[str, Path]:
    """The GGUF files in these folders, by their names of the form ORG/NAME:TAG."""
    files = {name: gguf_tags(stored_ggufs(repository / name)) for name in stored}
    return {f"{name}:{tag}": repository / name / file for name in files for tag, file in files[name].items()}


def plain(written: str) -> str:
    """Without what may be put around a stored name: the hub's host, `:latest`, and the slash that a shell completes."""
    return _without_host(written).removesuffix(":latest").replace("\\", "/").rstrip("/")


def find(written: str, *lists: Iterable[str]) -> str | None:
    """In the first list that has it. Letter case, `:latest` and a unique name's organisation may be left out."""
    wanted, known = plain(written), [list(names) for names in lists]
    if any(wanted in names for names in known):
        return wanted
    for names in known:
        matches = {name for name in names if wanted.lower() in (name.lower(), name.lower().rpartition("/")[2])}
        if len(matches) > 1:
            raise SetupError(f"{written} could be {' or '.join(sorted(matches))}. Give the whole name.")
        if matches:
            return matches.pop()
    return None


def nearest(written: str, known: Iterable[str]) -> str:
    """A question to add to an error, or nothing."""
    by_stem = {_stem(name): name for name in reversed(list(known)) if name != written}
    wanted = _stem(written)
    close = difflib.get_close_matches(wanted, by_stem, n=1, cutoff=0.7)
    close = close or [stem for stem in reversed(by_stem) if len(wanted) > 2 and stem.startswith(wanted)]
    return f" Did you mean {by_stem[close[0]]}?" if close else ""


@contextmanager
def correcting(written: str, stored: Collection[str]) -> Iterator[None]:
    """Around a pull. If there is no such model, the error has the nearest name."""
    hint = nearest(written, [*stored, *SUGGESTED])
    is_bare = _WITHOUT_ORGANISATION.fullmatch(written) and written not in stored and not Path(written).exists()
    if is_bare and (hint or ":" in written):  # mistyped, or from Ollama's own library. Only old hub names look so
        hint = hint or " `ovms-py run` suggests some."
        raise SetupError(f"There is no model {written}. One on the hub is named ORG/NAME.{hint}")
    try:
        yield
    except NoSuchModel as error:
        raise SetupError(f"{error}\n{hint.strip() or '`ovms-py run` suggests some models.'}") from None


def advice(verb: str, stored: list[str], machine: Machine) -> str:
    """For a command that names no model."""
    fitting = suggestions(machine)
    has = f"{machine.memory_bytes / 2**30:.0f} GB of memory; {', '.join(machine.devices)}"
    parts = ["Stored models:\n" + "\n".join(f"  {name}" for name in stored)] if stored else []
    if fitting:
        rows = [
            (
                model.name,
                f"{model.download_bytes / 1e9:.1f} GB",
                f"{model.size_bytes / 1e9:.1f} GB",
                model.score or "-",
                model.about,
            )
            for model in fitting
        ]
        parts.append(
            f"These suit this machine ({has}):\n\n{table([('MODEL', 'DOWNLOAD', 'SIZE', 'SCORE', ''), *rows])}"
        )
        parts.append(
            "SCORE counts the tool-calling cases (BFCL) that we saw it get right. The samples\n"
            "differ, so they do not rank the models. The OpenVINO ones start soonest, as they\n"
            "need no conversion, but we have not run them, and their sizes are estimates."
        )
        parts += [f"Give {model.name} the flag {' '.join(model.flags)}." for model in fitting if model.flags]
    else:
        parts.append(f"None of the models that we know fits this machine ({has}).")
    names = [*(stored if verb == "run" else ()), *(model.name for model in fitting), "ORG/NAME"]
    return "\n\n".join([*parts, f"Try: ovms-py {verb} {names[0]}"])


def _without_host(written: str) -> str:
    """Unless the URL also picks a revision or a file."""
    with suppress(SetupError):
        if not ((source := on_hub(written)).revision or source.gguf_filename):
            return source.served_name
    return written


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", _USUAL_ENDING.sub("", name.lower().removesuffix(":latest").rpartition("/")[2]))
