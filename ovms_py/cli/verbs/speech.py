"""`ovms-py run` with a speech model: a recording to its words, or a text to a sound file."""

import asyncio
import itertools
import json
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

from ovms_py.cli.progress_line import spinner
from ovms_py.cli.remote import Remote, Upload
from ovms_py.cli.terminal import printable
from ovms_py.cli.verbs import prompts
from ovms_py.cli.verbs.display import ReplyView, aside
from ovms_py.errors import SetupError
from ovms_py.model_files.filesystem import rename

# From --format, or the suffix of --output, to the API's response_format. The first is the default.
_TRANSCRIPTS = {"txt": "text", "text": "text", "srt": "srt", "vtt": "vtt", "json": "verbose_json"}
_SOUNDS = {name: name for name in ("wav", "mp3", "flac", "opus", "aac", "pcm")} | {"ogg": "opus"}


def transcribe(server: Remote, name: str, given: Namespace) -> None:
    form = _format(given, _TRANSCRIPTS)
    route = f"/v1/audio/{'translations' if given.translate else 'transcriptions'}"
    fields = {"model": name, "response_format": form} | ({"language": given.language} if given.language else {})
    files = [] if given.prompt == ["-"] else [Path(os.path.expanduser(word)) for word in given.prompt]  # noqa: PTH111
    if not files and not prompts.is_piped():
        raise SetupError(f"{name} transcribes, and cannot chat. Give it a recording after its name, or pipe one in.")
    for file in files:
        if not os.path.exists(file) or file.is_dir():  # noqa: PTH110 (Path's raises)
            raise SetupError(f"{name} transcribes recordings, and there is no file {file}.")
        if given.output and given.output.exists() and given.output.samefile(file):
            raise SetupError(f"--output would overwrite the recording {file}. Choose another name.")
    if len(files) > 1 and form != "text":
        raise SetupError("Subtitles and JSON are for one recording. Give one at a time.")
    if form == "text" and not given.output:
        for recording in _recordings(files):
            asyncio.run(_show(server, route, Upload(fields | {"stream": "true"}, recording)))
        return
    with _replacing(given.output) if given.output else nullcontext() as output:
        for recording in _recordings(files):
            with spinner("Transcribing"):
                transcript = asyncio.run(_whole(server, route, Upload(fields, recording)))
            if output:
                output.write(transcript)
            else:
                print(printable(transcript.decode()), end="\n" if form == "verbose_json" else "")


def speak(server: Remote, name: str, given: Namespace) -> None:
    form = _format(given, _SOUNDS)
    if not (text := "\n\n".join(filter(None, [prompts.piped_text(), " ".join(given.prompt)]))).strip():
        raise SetupError(f"{name} speaks, and cannot chat. Give it a text after its name, or pipe one in.")
    body = {"model": name, "input": text, "response_format": form}
    body |= {key: getattr(given, key) for key in ("voice", "language", "speed") if getattr(given, key) is not None}
    path = given.output or (_free_name(f".{given.format or form}") if sys.stdout.isatty() else None)

    async def write(output: BinaryIO) -> None:
        # A player reads a pipe as it fills. A file waits for the end, as its header then has its length.
        is_file = stat.S_ISREG(os.fstat(output.fileno()).st_mode)
        async for piece in server.pieces("/v1/audio/speech", body | {"stream": not is_file}):
            output.write(piece)
            output.flush()

    if path is None:
        return asyncio.run(write(sys.stdout.buffer))
    with _replacing(path) as output, spinner("Speaking"):
        asyncio.run(write(output))
    aside(f"Saved {path}\n")


def _format(given: Namespace, formats: Mapping[str, str]) -> str:
    wanted = (given.format or (given.output.suffix[1:] if given.output else "")).lower()
    if wanted and wanted not in formats:
        raise SetupError(
            f"This model writes no {wanted}. --format, and the end of --output, take {', '.join(formats)}."
        )
    return formats[wanted or next(iter(formats))]


def _recordings(files: list[Path]) -> Iterator[Any]:
    """Each has only `read`, so it is sent in chunks. httpx would take a pipe's size, which is 0, for its length."""
    for file in files:
        with file.open("rb") as recording:
            yield SimpleNamespace(read=recording.read)
    if not files:
        yield SimpleNamespace(read=sys.stdin.buffer.read)


async def _show(server: Remote, route: str, upload: Upload) -> None:
    view, event = ReplyView(), dict[str, Any]()
    with ExitStack() as waiting, view:
        waiting.enter_context(spinner("Transcribing"))
        async for line in server.lines(route, upload):
            if not line.startswith(b"data: {"):
                continue
            if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                raise SetupError(printable(event["error"]["message"]))
            waiting.close()
            view.show("", event.get("delta", ""), ())
    if "text" not in event:
        raise SetupError("The server broke off the transcript.")
    if not event["text"]:
        aside("No speech was heard.\n")


async def _whole(server: Remote, route: str, upload: Upload) -> bytes:
    return b"".join([piece async for piece in server.pieces(route, upload)])


def _free_name(suffix: str) -> Path:
    names = (f"speech{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A failure leaves the file as it was. A device or a named pipe is written to as it is."""
    is_special, target = path.exists() and not path.is_file(), path.resolve()
    written = path if is_special else target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with written.open("wb") as file:
            yield file
        if not is_special:
            rename(written, target)
    except OSError as error:
        if error.filename not in (None, str(written)):  # a recording's
            raise
        raise SetupError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
    finally:
        if not is_special and written.exists():
            written.unlink()
