"""Images that come inside the request, in base64."""

import binascii
import re

from ovms_py.images.limits import Unusable, check_bytes

# What the first bytes of a PNG, JPEG, WebP, GIF, BMP and AVIF turn into.
_BARE = r"iVBORw0KGg|/9j/|_9j_|UklGR|R0lGOD|Qk[0-3][\w+/-]{29}|AAA...Z0eX"
_START = re.compile(rf"\s{{0,8}}(?:(?i:data:)(?P<header>[^,]{{0,256}}),?|(?={_BARE}))")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_inline(source: str) -> bool:
    return bool(_START.match(source))


def read_inline(source: str) -> bytes:
    """The declared type is not consulted. Line breaks, missing padding and the URL-safe alphabet all pass."""
    start = _START.match(source)
    assert start
    if start["header"] is not None and not start["header"].lower().rstrip().endswith("base64"):
        raise Unusable("a data: URL must have the form data:image/png;base64,DATA")
    digits = source[start.end() :].encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    check_bytes(len(digits) * 3 // 4)
    if not digits:
        raise Unusable("the image is empty")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise Unusable("the image is not valid base64") from None
