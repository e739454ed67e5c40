"""What a request's images may hold. docs/vision.md states each limit."""

FORMATS = "PNG, JPEG, WebP, GIF, BMP or AVIF"  # as a message names them
COUNT = 256
FILE_BYTES = 48 * 2**20
SIDE = 65_535
PIXELS = 70_000_000
JPEG_PIXELS = 210_000_000  # unless it is progressive, a JPEG is shrunk as it is decoded
JPEG_SCANS = 200  # each is a pass over all the pixels, and encoders write about ten
RLE_SIZE = 4_000_000  # pixels and bytes of a compressed BMP, which Pillow decodes in Python
KEPT_PIXELS = 2048 * 2048  # a larger picture is scaled down to this
REQUEST_PIXELS = 270_000_000  # after scaling: 130 screenshots in full HD, or 64 photos
DOWNLOAD_SECONDS = 30
REDIRECTS = 5


class Unusable(Exception):
    """Why an image is refused, in words that follow the name of its field."""


def check_bytes(size: int) -> None:
    if size > FILE_BYTES:
        raise Unusable(f"the image is over the limit of {FILE_BYTES // 2**20} MiB")
