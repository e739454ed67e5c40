"""An image file, decoded to what a viewer would show."""

import hashlib
import io
import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

from PIL import ExifTags, Image, UnidentifiedImageError

from ovms_py.images import limits
from ovms_py.images.limits import Unusable

Image.MAX_IMAGE_PIXELS = limits.JPEG_PIXELS // 2  # Pillow warns above this, and refuses above twice this
warnings.filterwarnings("ignore", module=r"PIL\.")  # the flaws of a client's file are nothing for the log

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")  # JPEG takes in MPO
_JPEG_START, _JPEG_END, _JPEG_TABLES, _JPEG_SCAN_HEADER = b"\xff\xd8", b"\xff\xd9", b"\xff\xc4", b"\xff\xda"
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_NEARLY_WHITE = 240


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    rgb: bytes = field(repr=False)  # row by row, three bytes a pixel
    digest: bytes  # SHA-256 of the size and the pixels


def decode(file: bytes) -> Picture:
    """The format is told from the bytes. An animation gives its first frame. Raises Unusable."""
    is_cut = file.startswith(_JPEG_START) and not _has_end(file)
    try:
        with Image.open(io.BytesIO(_with_end(file) if is_cut else file), formats=_FORMATS) as opened:
            _check_size(opened, file)
            size = _kept_size(*opened.size)
            opened.draft(None, size)
            opened.load()
            if is_cut and _lacks_rows(opened):
                raise Unusable("the image is damaged: the file is cut short, and lacks over an eighth of its rows")
            image = _in_colour(opened).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
            image = _upright(_opaque(image), opened)
    except UnidentifiedImageError:
        raise Unusable(f"this is not a {limits.FORMATS} image, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise Unusable(f"the image is over the limit of {_pixel_limits()}") from None
    except (Unusable, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise all kinds
        raise Unusable(f"the image is damaged: {str(error)[:100]}") from None
    rgb = image.tobytes()
    digest = hashlib.sha256(b"%dx%d:" % image.size)
    digest.update(rgb)
    return Picture(image.width, image.height, rgb, digest.digest())


def _check_size(image: Image.Image, file: bytes) -> None:
    """From the header alone, before any pixel takes memory."""
    is_progressive = image.info.get("progressive")
    most = limits.JPEG_PIXELS if image.format in ("JPEG", "MPO") and not is_progressive else limits.PIXELS
    if image.width * image.height > most or max(image.size) > limits.SIDE:
        raise Unusable(f"the image has {image.width} × {image.height} pixels, over the limit of {_pixel_limits()}")
    if is_progressive and _JPEG_SCAN.subn(b"", file, count=limits.JPEG_SCANS + 1)[1] > limits.JPEG_SCANS:
        raise Unusable(f"the JPEG is over the limit of {limits.JPEG_SCANS} scans")
    is_rle = image.format == "BMP" and image.info.get("compression") in (1, 2)
    if is_rle and max(image.width * image.height, len(file)) > limits.RLE_SIZE:
        raise Unusable(f"the compressed BMP is over the limit of {limits.RLE_SIZE} pixels or bytes. Save it as a PNG")


def _has_end(jpeg: bytes) -> bool:
    """A thumbnail has an end of its own, but that comes before the last scan."""
    return jpeg.rfind(_JPEG_END) > jpeg.rfind(_JPEG_SCAN_HEADER)


def _with_end(jpeg: bytes) -> bytes:
    """A progressive JPEG has tables and a header before each scan. One of those that is itself cut is dropped."""
    last = max(jpeg.rfind(_JPEG_TABLES), jpeg.rfind(_JPEG_SCAN_HEADER))
    length = max(int.from_bytes(jpeg[last + 2 : last + 4]), 2)
    return (jpeg if last + 2 + length <= len(jpeg) else jpeg[:last]) + _JPEG_END


def _lacks_rows(jpeg: Image.Image) -> bool:
    """The decoder paints what is missing middle grey. One row of blocks may always be, however small the picture."""
    top = max(jpeg.height - max(jpeg.height // 8, 17), 0)
    counts = jpeg.crop((0, top, jpeg.width, jpeg.height)).histogram()  # 256 levels for each band
    return all(level % 256 in (127, 128) for level, count in enumerate(counts) if count)


def _pixel_limits() -> str:
    return (
        f"{limits.PIXELS // 10**6} megapixels ({limits.JPEG_PIXELS // 10**6} for a baseline JPEG) "
        f"and {limits.SIDE} pixels a side"
    )


def _kept_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(limits.KEPT_PIXELS / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


def _in_colour(image: Image.Image) -> Image.Image:
    """As RGB, or as RGBA if any of it may be transparent."""
    if image.mode.startswith("I"):  # grey in 16 bits, which Pillow would clip and not scale
        levels, clear = image.convert("I"), image.info.get("transparency")
        image = levels.point([level >> 8 for level in range(2**16)], "L")
        if clear is not None:
            image.putalpha(levels.point([255 * (level != clear) for level in range(2**16)], "L"))
    # Windows leaves the fourth byte of a screenshot's pixels at 0, even where the header calls it alpha.
    is_padded = image.format == "BMP" and image.mode == "RGBA" and not image.getbbox()
    mode = "RGBA" if image.has_transparency_data and not is_padded else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _opaque(image: Image.Image) -> Image.Image:
    """On white, unless that would hide it all, as it does a white logo."""
    if image.mode == "RGB":
        return image
    on_white = _laid_on("white", image)
    return on_white if any(on_white.convert("L").histogram()[:_NEARLY_WHITE]) else _laid_on("black", image)


def _laid_on(colour: str, image: Image.Image) -> Image.Image:
    ground = Image.new("RGB", image.size, colour)
    ground.paste(image, mask=image)
    return ground


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which writes the metadata anew and fails on flaws in any part of it."""
    turn = None
    with suppress(Exception):
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)
