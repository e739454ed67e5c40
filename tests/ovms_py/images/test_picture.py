"""Image files as people save them."""

import io
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from ovms_py.images import limits
from ovms_py.images.limits import Unusable
from ovms_py.images.picture import decode
from tests.support.fuzzing import fuzzed
from tests.support.pictures import BLACK, BLUE, GREEN, RED, WHITE, quarters, saved

KINDS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF"]
LATER_FRAMES = {"save_all": True, "append_images": [Image.new("RGB", (64, 32))]}


def shows(file, *colours):
    """Whether the middles of the four quarters have these colours, but for the losses of compression."""
    picture = decode(file)
    image = Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)
    seen = [image.getpixel((image.width * x // 4, image.height * y // 4)) for y in (1, 3) for x in (1, 3)]
    return sum(seen, ()) == pytest.approx(sum(colours, ()), abs=12)


def png_that_claims(width, height):
    file = saved(quarters())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def jpeg_that_claims(width, height, **options):
    file = saved(quarters(), "JPEG", **options)
    return file.replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, height, width))


def bmp(width, height, bits, compression, tables, pixels, header_size=40):
    header = struct.pack("<IiiHHI20x", header_size, width, height, 1, bits, compression) + tables
    return b"BM" + struct.pack("<I4xI", 14 + len(header) + len(pixels), 14 + len(header)) + header + pixels


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[(kind, "RGB", {}) for kind in KINDS],
        *[(kind, "RGB", LATER_FRAMES) for kind in ("PNG", "MPO", "WEBP", "GIF", "AVIF")],
        ("PNG", "P", {}),
        ("BMP", "P", {}),
        ("PNG", "RGBA", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"exif": b"Exif\0\0MM\0*\xff\xff\xff\xffbroken"}),
        ("PNG", "RGB", {"exif": b"Exif\0\0broken"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_each_way_of_saving_shows_the_same(kind, mode, options):
    assert shows(saved(quarters().convert(mode), kind, **options), RED, GREEN, BLUE, WHITE)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "L"), ("PNG", "LA"), ("JPEG", "L"), ("GIF", "L")])
def test_grey(kind, mode):
    assert shows(saved(quarters().convert(mode), kind), (76,) * 3, (150,) * 3, (29,) * 3, WHITE)


@pytest.mark.parametrize(
    ("alphas", "first"), [((0, 0, 0, 0), RED), ((0, 255, 255, 255), WHITE)], ids=["unused", "used"]
)
def test_a_windows_screenshot_with_an_alpha_mask(alphas, first):
    masks = struct.pack("<4I68x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    pixels = b"".join(bytes([*rgb[::-1], alpha]) for rgb, alpha in zip((RED, GREEN, BLUE, WHITE), alphas, strict=True))
    assert shows(bmp(2, -2, 32, 3, masks, pixels, header_size=124), first, GREEN, BLUE, WHITE)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"\xff\xd9 as a thumbnail ends"}], ids=str)
def test_a_jpeg_without_its_last_bytes(options):
    file = saved(quarters(320, 240), "JPEG", **options)
    assert all(shows(file[:-missing], RED, GREEN, BLUE, WHITE) for missing in range(1, 70))


def test_a_whole_jpeg_may_be_grey():
    assert shows(saved(Image.new("L", (64, 64), 128), "JPEG") + b"padding", *[(128,) * 3] * 4)


def test_one_bit_and_sixteen():
    assert shows(saved(quarters().convert("1", dither=Image.Dither.NONE)), BLACK, WHITE, BLACK, WHITE)
    deep = Image.frombytes("I;16", (2, 2), struct.pack("<4H", 0, 0x4000, 0x8000, 0xFFFF))
    assert shows(saved(deep), BLACK, (64,) * 3, (128,) * 3, WHITE)
    assert shows(saved(deep, transparency=0x4000), BLACK, WHITE, (128,) * 3, WHITE)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "AVIF"])
def test_what_is_transparent_is_white(kind):
    image = quarters().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 16))
    assert shows(saved(image, kind, lossless=True), WHITE, GREEN, BLUE, WHITE)


def test_a_transparent_colour_and_half_transparency():
    assert shows(saved(quarters(), transparency=RED), WHITE, GREEN, BLUE, WHITE)
    assert shows(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 128))), *[(127,) * 3] * 4)


def test_a_white_logo_stays_visible():
    logo = Image.new("RGBA", (2, 2))
    logo.putpixel((0, 0), (*WHITE, 255))
    assert shows(saved(logo), WHITE, BLACK, BLACK, BLACK)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(10))
def test_it_is_turned_as_pillow_turns_it(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(quarters(), kind, exif=exif)
    picture, expected = decode(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert (picture.width, picture.height, picture.rgb) == (*expected.size, expected.tobytes())
    assert picture.width == (32 if 5 <= orientation <= 8 else 64)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_picture_is_scaled_down_in_its_own_shape(kind, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_PIXELS", 80 * 60)
    file = saved(quarters(800, 600), kind)
    assert (decode(file).width, decode(file).height) == (80, 60) and shows(file, RED, GREEN, BLUE, WHITE)


def test_the_digest_is_that_of_the_pixels_and_the_size():
    def digest(size, kind="PNG", dot=RED):
        image = Image.new("RGB", size, RED)
        image.putpixel((1, 1), dot)
        return decode(saved(image, kind)).digest

    assert digest((4, 6)) == digest((4, 6), "GIF")
    assert len({digest((4, 6)), digest((6, 4)), digest((4, 6), dot=(254, 0, 0))}) == 3


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"<svg/>", "not a PNG, JPEG, WebP, GIF, BMP or AVIF"),
        (saved(quarters(), "TIFF"), "not a PNG"),
        (saved(quarters())[:-40], "damaged"),
        (saved(quarters(), "BMP")[:-400], "damaged"),
        (saved(quarters(), "AVIF")[:-40], "damaged"),
        (saved(quarters(), "JPEG")[:100], "damaged"),
        (saved(quarters(640, 480), "JPEG")[:-2000], "cut short"),
        (saved(quarters(640, 480).convert("CMYK"), "JPEG")[:-4000], "cut short"),
        (bmp(3000, 3000, 8, 1, bytes(1024), b"\0\0"), "compressed BMP is over the limit"),
        (png_that_claims(9000, 9000), "9000 × 9000 pixels, over the limit of 70 megapixels"),
        (png_that_claims(1, 100_000), "65535 pixels a side"),
        (png_that_claims(10**6, 10**6), "over the limit"),
        (jpeg_that_claims(16000, 16000), "210 for a baseline JPEG"),
        (jpeg_that_claims(9000, 9000, progressive=True), "over the limit"),
        (saved(quarters(), "JPEG", progressive=True) + b"\xff\xda\x00\x08" * 200, "200 scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_gets_the_cause(file, cause):
    with pytest.raises(Unusable, match=cause):
        decode(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@fuzzed(150)
@given(st.sampled_from(KINDS), st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_decoded_or_refused(kind, at, damage):
    file = bytearray(saved(quarters(), kind))
    at %= len(file)
    file[at : at + len(damage)] = damage
    try:
        picture = decode(bytes(file))
    except Unusable:
        return
    assert 0 < len(picture.rgb) == picture.width * picture.height * 3 <= limits.KEPT_PIXELS * 3
