"""The sizes at which images are read, against transformers' own."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.errors import SetupError
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import VISION_LANGUAGE_GRAPH

QWEN = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
GEMMA4 = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280}
ordinary = st.tuples(st.integers(40, 3000), st.integers(40, 3000))
any_size = st.tuples(st.integers(1, 65_535), st.integers(1, 64)).flatmap(lambda size: st.permutations(size).map(tuple))


@pytest.fixture(scope="module")
def vision_of(tmp_path_factory):
    def read(model_type, processor, **config):
        folder = tmp_path_factory.mktemp(model_type)
        (folder / VISION_LANGUAGE_GRAPH).touch()
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **config}))
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return ModelFolder(folder).vision

    return read


def test_qwen_resizes_as_transformers_does_up_to_its_cap(vision_of):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    vision = vision_of("qwen3_5", QWEN)

    @given(ordinary)
    def check(size):
        assert vision.size(size, 1) == smart_resize(*size, 32, 2**16, 1024 * 32**2)

    check()


def test_gemma4_resizes_as_transformers_does(vision_of):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    vision = vision_of("gemma4", GEMMA4)

    @given(ordinary | any_size)
    def check(size):
        assert vision.size(size, 1) == get_aspect_ratio_preserving_size(*size, 16, 280 * 9, 3)

    check()


def test_the_engine_takes_any_image_that_was_fitted_for_qwen_as_it_is(vision_of):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    vision = vision_of("qwen3_vl", QWEN)

    @given(ordinary | any_size, st.integers(1, 16))
    def check(size, images):
        fitted = vision.size(size, images)
        assert smart_resize(*fitted, 32, 2**16, 2**24) == fitted
        assert max(fitted) < 200 * min(fitted)
        assert 64 <= vision.tokens(fitted) <= vision.prompt_tokens / images

    check()


def test_another_architecture_has_no_vision_input(vision_of):
    assert vision_of("mistral3", {}) is None
    assert vision_of("minicpmv", {}, version=4.5) is None


def test_missing_settings_are_named(vision_of):
    with pytest.raises(SetupError, match=r"patch_size.*--text_only"):
        vision_of("gemma4", {})
    with pytest.raises(SetupError, match=r"sub_GN.*--text_only"):
        vision_of("phi3_v", {"num_crops": 4})
