"""A request's images, read and decoded off the event loop and within bounds of memory."""

import asyncio
import gc
import hashlib
import logging
import re
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakValueDictionary

from cachetools import FIFOCache

from io_processing.conversation import Image
from ovms_py.errors import InvalidRequest, Overloaded, invalid
from ovms_py.images import limits
from ovms_py.images.downloads import download
from ovms_py.images.files import read_file
from ovms_py.images.inline import is_inline, read_inline
from ovms_py.images.limits import Unusable
from ovms_py.images.picture import Picture, decode
from ovms_py.settings import ServerSettings

logger = logging.getLogger(__name__)

_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 2**14  # so that tiny pictures do not fill the cache with its own records
_HELD_BYTES = 2 * 2**30  # by all requests together: a few kilobytes of PNG can decode to many megabytes
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,30}://", re.IGNORECASE)

_DECODERS = ThreadPoolExecutor(2, "images")
_fetching = asyncio.Semaphore(8)  # files that are being read, or wait for a decoder
# Both by the hash of what was decoded. A picture that is used again is entered again, at the back.
_recent: FIFOCache[bytes, Picture] = FIFOCache(_CACHE_BYTES, lambda picture: len(picture.rgb) + _ENTRY_BYTES)
_held: WeakValueDictionary[bytes, Picture] = WeakValueDictionary()


async def load_images(
    images: Sequence[Image], server: ServerSettings, salt: str = "", optional: Container[str] = ()
) -> list[Picture | None]:
    """One after another, so that a request with many does not hold up the others. A refusal names the image.

    One whose field is `optional` gives None instead. Only requests with the same `salt` share decoded pictures.
    """
    if len(images) > limits.COUNT:
        problem = f"the request has {len(images)} images, over the limit of {limits.COUNT}"
        raise _refusal(images[limits.COUNT], problem)
    # Held from now on, or a history that outgrows the cache would push out each picture just before its turn.
    cached = list(_recent.values()) if images else []
    pictures: list[Picture | None] = []
    pixels = 0
    for image in images:
        try:
            key, picture = await _load(image.source, server, salt.encode())
        except Unusable as problem:
            if image.field not in optional:
                raise _refusal(image, str(problem)) from None
            logger.info("The image at %s is left out: %s", image.field, problem)
            pictures.append(None)
            continue
        if (pixels := pixels + picture.width * picture.height) > limits.REQUEST_PIXELS:
            most = limits.REQUEST_PIXELS // 10**6
            raise _refusal(image, f"the images are together over the limit of {most} megapixels")
        _recent[key] = picture = _held.setdefault(key, picture)
        pictures.append(picture)
    del cached
    return pictures


def _refusal(image: Image, problem: str) -> InvalidRequest:
    """At these words Claude Code drops the image from its history. At any others it sends it with every turn."""
    return invalid(image.field, f"could not process image: {problem}")


async def _load(source: str, server: ServerSettings, salt: bytes) -> tuple[bytes, Picture]:
    if is_inline(source):
        key = await asyncio.to_thread(lambda: _hash(b"inline" + salt, source.encode()))
        return key, _held.get(key) or await _decoding(lambda: decode(read_inline(source)))
    async with _fetching:  # at each request, since what a name stands for can change
        if _URL.match(source):
            file = await download(source, server.allowed_media_domains)
        else:
            file = await asyncio.to_thread(read_file, source, server.allowed_local_media_path)
        key = await asyncio.to_thread(_hash, b"file" + salt, file)
        return key, _held.get(key) or await _decoding(partial(decode, file))


async def _decoding(work: Callable[[], Picture]) -> Picture:
    if _is_full():
        gc.collect()  # a failed request can leave its pictures in a cycle
        if _is_full():
            raise Overloaded("Too many images are being worked on. Try again shortly.", code="queue_full")
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, work)


def _is_full() -> bool:
    return sum(len(picture.rgb) for picture in _held.values()) > _HELD_BYTES


def _hash(kind: bytes, content: bytes) -> bytes:
    return kind + hashlib.sha256(content).digest()
