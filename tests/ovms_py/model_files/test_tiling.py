"""The grids and the token counts of tiled images, against those of each model's own processor."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.model_files.preprocessing import tiling

PINPOINTS = [(336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008)]  # heights and widths
INTERNVL = partial(tiling.internvl, side=448, tile_tokens=256, tiles=range(1, 13), has_overview=True)
LLAVA_NEXT = partial(tiling.llava_next, side=336, patch=14, canvases=[size[::-1] for size in PINPOINTS])
MINICPM = partial(tiling.minicpm, side=448, patch=14, most_tiles=9, tile_tokens=64)
PHI3 = partial(tiling.phi3, most_tiles=4)

ordinary = st.tuples(st.integers(40, 3000), st.integers(40, 3000))
thin = st.tuples(st.integers(1, 65_535), st.integers(1, 64)).flatmap(lambda size: st.permutations(size).map(tuple))


def test_internvl_tiles_as_transformers_does():
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

    @given(ordinary | thin)
    def check(size):
        assert INTERNVL(size).grid == get_optimal_tiled_canvas(size[::-1], (448, 448), 1, 12)

    check()


def test_llava_next_has_as_many_tokens_as_in_transformers():
    from transformers.models.llava_next.processing_llava_next import LlavaNextProcessor

    processor = object.__new__(LlavaNextProcessor)
    processor.image_processor = SimpleNamespace(image_grid_pinpoints=PINPOINTS)
    processor.patch_size, processor.num_additional_image_tokens = 14, 0

    @given(ordinary | thin)
    def check(size):
        assert LLAVA_NEXT(size).tokens == processor._get_number_of_features(*size[::-1], 336, 336)

    check()


# From Microsoft's Phi3VImageProcessor and OpenBMB's MiniCPMVImageProcessor, which no package holds.
@pytest.mark.parametrize(
    ("size", "phi3", "minicpm"),
    [
        ((64, 64), ((672, 672), 757), ((448, 448), 66)),
        ((448, 448), ((672, 672), 757), ((448, 448), 66)),
        ((640, 480), ((672, 672), 757), ((728, 546), 198)),
        ((1080, 1920), ((672, 672), 757), ((952, 1680), 597)),
        ((1500, 400), ((1008, 336), 601), ((1736, 462), 330)),
        ((611, 905), ((672, 672), 757), ((518, 784), 199)),
        ((2560, 1440), ((672, 672), 757), ((1680, 952), 595)),
        ((100, 1700), ((336, 1344), 781), ((112, 1848), 66)),
    ],
)
def test_canvases_and_tokens_are_those_of_the_makers_processors(size, phi3, minicpm):
    assert [(each.canvas, each.tokens) for each in (PHI3(size), MINICPM(size))] == [phi3, minicpm]


@given(ordinary | thin, st.sampled_from([INTERNVL, LLAVA_NEXT, MINICPM, PHI3]))
def test_any_image_fits_on_a_small_canvas(size, tile):
    laid = tile(size)
    assert all(0 < content <= canvas for content, canvas in zip(laid.content, laid.canvas, strict=True))
    assert math.prod(laid.tile) < 1.5 * 448**2
    assert 0 < laid.tokens <= 13 * 256
