"""The server process: listen, load, announce, and drain on a signal."""

import asyncio
import errno
import ipaddress
import json
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

import uvicorn

from ovms_py.api.app import create_app
from ovms_py.api.http.connections import Connection, Listener, connection_cap
from ovms_py.api.http.event_loop import EventLoop
from ovms_py.api.http.request_log import RequestLog
from ovms_py.api.ollama.pulls import Pulls
from ovms_py.cli.terminal import command_line
from ovms_py.cli.warm_prompts import read_warm_prompts
from ovms_py.engine.process import STOP_SIGNALS
from ovms_py.engine.supervisor import stop_spare_worker
from ovms_py.errors import SetupError
from ovms_py.repository.pull.hub_store import HubStore
from ovms_py.scoring.models import EmbeddingModel, RerankModel
from ovms_py.serving import metrics
from ovms_py.serving.model import Model
from ovms_py.serving.registry import Registry
from ovms_py.serving.slot import ModelTypes
from ovms_py.settings import Catalog, ServerSettings
from ovms_py.speech.synthesis.model import SpeechModel
from ovms_py.speech.transcription.model import TranscriptionModel
from ovms_py.text.language_model import LanguageModel

logger = logging.getLogger(__name__)

MODEL_TYPES: ModelTypes = {
    model.kind: model for model in (LanguageModel, EmbeddingModel, RerankModel, TranscriptionModel, SpeechModel)
}
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that we never close one under a new request
_FLUSH_SECONDS = 2  # after the drain, for the errors to reach their clients


def serve(settings: ServerSettings, read_catalog: Callable[[], Catalog]) -> None:
    """Return after SIGTERM or Ctrl-C."""
    if settings.enable_model_management and not (settings.repository and settings.api_key):
        raise SetupError("--enable_model_management needs `ovms-py serve`, and a key in --api_key_file or API_KEY.")
    if settings.tls_certificate:
        _check_certificate(settings.tls_certificate, settings.tls_key)
    warm_prompts = read_warm_prompts(settings.warm_prompts) if settings.warm_prompts else ()
    listeners = [_listen(address, settings.port) for address in settings.addresses]
    exposed = [host for host in (s.getsockname()[0] for s in listeners) if not ipaddress.ip_address(host).is_loopback]
    if exposed and not settings.api_key:
        logger.warning("Listening on %s with no API key: anyone who reaches it can use it", ", ".join(exposed))
    if settings.metrics_enable and (unknown := metrics.unknown_names(settings.metrics_list)):
        logger.warning("Ignoring %s in metrics_list: this server has no such metric", ", ".join(unknown))
    if settings.allowed_local_media_path and not settings.allowed_local_media_path.is_dir():
        logger.warning("--allowed_local_media_path %s is not a folder", settings.allowed_local_media_path)
    may_manage = settings.enable_model_management or not exposed
    pulls = Pulls(HubStore(settings.repository)) if settings.repository and may_manage else None
    # Threads render large prompts, and health checks should not wait long for them.
    sys.setswitchinterval(0.001)
    with asyncio.Runner(loop_factory=EventLoop) as runner:
        runner.run(_run(settings, Registry(settings, read_catalog, MODEL_TYPES, warm_prompts), listeners, pulls))


@contextmanager
def in_background(settings: ServerSettings, read_catalog: Callable[[], Catalog]) -> Iterator[int]:
    """A server for this process's own use, in a thread, which leaves Ctrl-C to the caller. Gives its port."""
    listener, stopper = _listen(settings.addresses[0], settings.port), Future[Callable[[], object]]()

    async def run() -> None:
        registry, stopped = Registry(settings, read_catalog, MODEL_TYPES), asyncio.Event()
        server, loop = _DrainingServer(settings, registry), asyncio.get_running_loop()
        await registry.reload()
        serving = asyncio.create_task(server.serve([listener]))
        watching = asyncio.create_task(registry.watch())
        stopper.set_result(lambda: loop.call_soon_threadsafe(stopped.set))
        await stopped.wait()
        watching.cancel()
        server.handle_exit(signal.SIGTERM, None)
        await serving

    def run_loop() -> None:
        try:
            with asyncio.Runner(loop_factory=EventLoop) as runner:
                runner.run(run())
        except Exception as error:
            stopper.set_exception(error)

    (thread := threading.Thread(target=run_loop, daemon=True)).start()
    stop = stopper.result()
    try:
        yield listener.getsockname()[1]
    finally:
        stop()
        thread.join()


def _check_certificate(certificate: Path, key: Path | None) -> None:
    """uvicorn would end in a traceback, or wait for a password."""

    def refuse_password() -> NoReturn:
        raise SetupError(f"The key in {key or certificate} is encrypted. Decrypt it with `openssl pkey`.")

    for file in filter(None, (certificate, key)):
        if not os.access(file, os.R_OK) or file.is_dir():
            raise SetupError(f"Cannot read {file}. Check --tls_certificate and --tls_key.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if "MISMATCH" in str(error):
            raise SetupError(f"The key in {key or certificate} is not that of the certificate {certificate}.") from None
        raise SetupError(
            f"TLS needs a certificate in {certificate} and its key in {key or 'the same file or --tls_key'}, "
            f"both in PEM format: {error}"
        ) from None


def _listen(address: str, port: int) -> socket.socket:
    host = address.strip("[]")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} is in use on {host}. Choose another with --rest_port.") from None
        cause = f"cannot listen on {host} port {port}: {error.strerror}"
        raise SetupError(f"{cause}. Check --rest_bind_address and --rest_port.") from None
    return Listener(listener, connection_cap())


class _DrainingServer(uvicorn.Server):
    def __init__(self, settings: ServerSettings, registry: Registry, pulls: Pulls | None = None) -> None:
        app = create_app(registry, settings, pulls)
        super().__init__(
            uvicorn.Config(
                RequestLog(app, settings.api_key),
                http=Connection,
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                ssl_certfile=settings.tls_certificate,
                ssl_keyfile=settings.tls_key,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(settings.drain_seconds) + 1 + _FLUSH_SECONDS,
            )
        )
        self._settings, self._registry, self._pulls = settings, registry, pulls
        self._loop, self._signalled = asyncio.get_running_loop(), asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._signalled.set)

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second to look for a signal. Once is enough to renew the Date header."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._signalled.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain are ended by closing their models, so that they get a proper error."""
        logger.info("Stopping. Running requests have %g s to finish", self._settings.drain_seconds)
        closing = asyncio.create_task(super().shutdown(sockets))
        if self._pulls:
            await self._pulls.aclose()
        await asyncio.wait([closing], timeout=self._settings.drain_seconds)
        await self._registry.aclose()
        await closing


async def _run(
    settings: ServerSettings, registry: Registry, listeners: list[socket.socket], pulls: Pulls | None
) -> None:
    server = _DrainingServer(settings, registry, pulls)
    for stop_signal in STOP_SIGNALS:
        # uvicorn raises the signal again when it has drained, which would make a clean stop look like a crash.
        signal.signal(stop_signal, lambda *_: setattr(server, "should_exit", True))
    models = asyncio.create_task(_load_and_watch(settings, registry, listeners[0]))
    serving = asyncio.create_task(server.serve(listeners))
    try:
        await asyncio.wait([models, serving], return_when=asyncio.FIRST_COMPLETED)
        if models.done():
            models.result()
        await serving
    finally:
        models.cancel()
        serving.cancel()
        await registry.aclose()


async def _load_and_watch(settings: ServerSettings, registry: Registry, listener: socket.socket) -> None:
    await registry.reload()
    await stop_spare_worker()
    if registry.is_closed:
        return
    if settings.has_one_model:
        for name, status in registry.statuses().items():
            if status.state == "failed":
                raise SetupError(f"{name} did not load: {status.error}")
    print(_banner(registry, settings, settings.url(*listener.getsockname()[:2])), flush=True)
    if settings.poll_seconds:
        await registry.watch()


def _banner(registry: Registry, settings: ServerSettings, url: str) -> str:
    loaded = registry.loaded()
    aliases = {alias: f"another name for {name}" for name in registry.names() for alias in registry.aliases(name)}
    lines = [f"{'Ready' if registry.is_ready else 'Listening'} at {url}/v1 (try it in a browser at {url})"]
    if settings.repository and registry.statuses():
        lines.append(f"The models in {settings.repository}:")
    elif settings.repository:
        lines.append(f"{settings.repository} holds no model yet. `ovms-py pull` suggests some.")
    for name, status in registry.statuses().items():
        state = _describe(loaded[name]) if name in loaded else status.error or "loads on its first request"
        lines.append(f"  {name}: {aliases.get(name, state)}")
    if model := next(iter(loaded.values()), None):
        key = ' -H "Authorization: Bearer YOUR_KEY"' * bool(settings.api_key)
        lines += ["", f"curl {url}/v1/{model.kind.route}{key} {command_line(_example(model))}"]
    return "\n".join(["", *lines, ""])


def _example(model: Model) -> list[str]:
    """curl's arguments for a first request."""
    body = {"model": model.settings.name, **model.kind.example}
    if model.kind.audio == "input":
        return [word for name, value in body.items() for word in ("-F", f"{name}={value}")]
    return ["-d", json.dumps(body), *(["-o", "hello.mp3"] if model.kind.audio == "output" else [])]


def _describe(model: Model) -> str:
    limits = model.engine.scheduler.limits
    if not model.kind.writes_text:
        return f"{model.kind.purpose} on {limits.device}"
    parsers = model.processor.output_format
    cache = f", cache of {limits.cache_tokens} tokens" if limits.cache_tokens else ""
    images = ", takes images" if model.processor.takes_images else ""
    return (
        f"{limits.device}, {limits.backend}{cache}{images}, "
        f"tool parser {parsers.tool_parser or 'none'}, reasoning parser {parsers.reasoning_parser or 'none'}"
    )
