"""`ovms-py run`: find or pull the model, find or start a server, and then answer or chat."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ovms_py.cli import one_model, translate
from ovms_py.cli.remote import NoServer, Refusal, Remote
from ovms_py.cli.verbs import names, prompts, servers, speech, syntax
from ovms_py.cli.verbs.chat import Chat, converse
from ovms_py.errors import SetupError
from ovms_py.model_files.layout import language_graph
from ovms_py.repository.config.catalog import stored_names
from ovms_py.repository.versions import current_version

logger = logging.getLogger(__name__)

# By the mode that /v1/models tells.
_HEARS, _SPEAKS = "audio_transcription", "audio_speech"
_SPEECH = {_HEARS: speech.transcribe, _SPEAKS: speech.speak}
_SPEECH_FLAGS = {"translate": {_HEARS}, "voice": {_SPEAKS}, "speed": {_SPEAKS}}
_SPEECH_FLAGS |= {flag: {_HEARS, _SPEAKS} for flag in ("output", "format", "language")}


def run(given: Namespace) -> None:
    tools = prompts.read_tools(given.tools) if given.tools else []
    if not given.prompt:
        prompts.require_input()
    with _served(given) as (server, name):
        about = _describe(server, name)
        for flag, modes in _SPEECH_FLAGS.items():
            if getattr(given, flag) is not None and about["mode"] not in modes:
                raise SetupError(f"--{flag} is not for a model such as {name}. `ovms-py run --help` explains it.")
        try:
            if about["mode"] in _SPEECH:
                _SPEECH[about["mode"]](server, name, given)
            else:
                _answer(server, name, given, about, tools)
        except BrokenPipeError:  # its reader has seen enough, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _answer(server: Remote, name: str, given: Namespace, about: Any, tools: list[Any]) -> None:
    typed, piped = prompts.typed_text(given.prompt), prompts.piped_text()
    if not typed and "\n" not in piped:  # a prompt, not a document, whose paths would be none of our business
        typed, piped = piped, ""
    is_chat = not (typed or piped).strip()
    if is_chat and not (sys.stdin and sys.stdin.isatty()):
        raise SetupError(prompts.NO_PROMPT)
    if about["mode"] != "chat":
        return _embed(server, name, about["mode"], "\n\n".join(filter(None, [piped, typed])))
    takes_images = about["capabilities"]["image_input"]["supported"]
    chat = Chat(server, name, takes_images, given.system, tools, given.think, not given.hidethinking, given.verbose)
    if is_chat:
        chat.load()
        return converse(chat)
    message = chat.message(typed)
    message["content"] = "\n\n".join(filter(None, [piped, message["content"]]))
    chat.load()
    chat.send(message)


@contextmanager
def _served(given: Namespace) -> Iterator[tuple[Remote, str]]:
    """A server that has the model, and its name there."""
    repository = translate.repository(given)
    stored, (running, served) = stored_names(repository), _running_server(given)
    known = [*stored, *names.tags(repository, stored)]
    is_path = os.path.exists(given.model) and given.model not in (*served, *known)  # noqa: PTH110 (Path's raises)
    name = None if is_path else names.find(given.model, served, known, names.SUGGESTED)
    if running and name in served:
        yield running, str(name)
        return
    written = name or given.model.removesuffix(":latest")
    if is_path and (Path(written).is_file() or language_graph(current_version(Path(written)))):
        given.model_path, running = Path(written), None  # it is ready to serve where it lies
    elif name in stored and not translate.flags_given(given, *translate.PULL_FLAGS):
        given.model_path, given.model_name = repository / written, written
    else:
        given.source_model = written
    with names.correcting(written, [*served, *known]):
        read_catalog = one_model.catalog_reader(given)
    catalog = read_catalog()
    if not catalog.models:
        raise SetupError("".join(catalog.refused.values()))
    name = catalog.models[0].name
    if running and name not in served and _has_found(running, name):
        yield running, name
        return
    if running:
        logger.info("The server at %s does not have %s, so it is loaded here", running.url, name)
    with servers.private(given, read_catalog) as own:
        yield own, name


def _running_server(given: Namespace) -> tuple[Remote | None, list[str]]:
    """With the names of its models. It cannot follow flags for the model, so with those it is not asked."""
    if translate.flags_given(given, *syntax.LOADING_FLAGS):
        return None, []
    server = servers.named(given)
    try:
        if isinstance(about := server.call("/v2"), dict) and about.get("name") == "ovms-py":
            return server, list(server.call("/v1/config"))
    except (NoServer, Refusal) as error:
        if given.rest_bind_address:  # the person counts on that machine
            raise
        if isinstance(error, Refusal) and error.status == 401:
            logger.warning("%s The model is loaded here instead.", error)
    return None, []


def _has_found(server: Remote, name: str) -> bool:
    """Under `serve`, it looks in its repository for a name that is new to it."""
    with suppress(NoServer, Refusal):
        return bool(_describe(server, name))
    return False


def _describe(server: Remote, name: str) -> Any:
    return server.call(f"/v1/models/{quote(name)}")


def _embed(server: Remote, name: str, mode: str, text: str) -> None:
    if mode != "embedding":
        raise SetupError(f"{name} is a reranker, and cannot chat. Start `ovms-py serve`, and call /v1/rerank.")
    if not text.strip():
        raise SetupError(f"{name} is an embedder, and cannot chat. Give it a text after its name to get a vector.")
    Chat(server, name).load()
    print(json.dumps(server.call("/api/embed", {"model": name, "input": text})["embeddings"][0]))
