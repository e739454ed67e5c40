"""How the worker arranges the embeddings of an image's tiles, and hands them to the stateful pipeline.

No package has Phi-3.5-vision or MiniCPM-V, so they have no miniature. Their graphs are toys here, and the reference is
the code with which optimum-intel runs their exports.
"""

import json
from types import SimpleNamespace

import numpy
import openvino
import PIL.Image
import pytest
import tokenizers

from ovms_py.engine.genai.vision import sheets
from ovms_py.engine.genai.vision.encoders import load_encoder
from ovms_py.images import Picture
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import VISION_LANGUAGE_GRAPH
from ovms_py.text.prompt_images import fitted
from scripts.support.tested_models import EXACT

WIDTH = 16
HALVES = [0.5] * 3


@pytest.mark.parametrize("count", [1, 37, 64])
def test_a_sheet_keeps_embeddings_of_any_size_to_15_bits(count):
    chance = numpy.random.default_rng(0)
    rows = (chance.normal(size=(count, 96)) * 10 ** chance.uniform(-6, 4, (count, 96))).astype(numpy.float32)
    rows[0, :4] = 0, -1, 1, numpy.nextafter(1, 0, dtype=numpy.float32)
    pixels = sheets.sheet(rows).transpose(2, 0, 1)[None].astype(numpy.float32)
    (read,) = openvino.Core().compile_model(sheets.reader(96), "CPU")(pixels)[0]
    numpy.testing.assert_allclose(read, rows, rtol=2**-14)


def toy_export(folder, config, processor, **graphs):
    """Each graph is a function, with examples of its inputs by name."""
    import torch

    class Graph(torch.nn.Module):
        def forward(self, *inputs):
            return self.function(*inputs)

    for role, (function, examples) in graphs.items():
        (module := Graph()).function = function
        graph = openvino.convert_model(module, example_input=tuple(examples.values()))
        for port, name in zip(graph.inputs, examples, strict=True):
            port.set_names({name})
        openvino.save_model(graph, folder / f"openvino_{role}_model.xml", compress_to_fp16=False)
    (folder / VISION_LANGUAGE_GRAPH).touch()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return ModelFolder(folder)


def noise_for(folder, size):
    return fitted(Picture(*size, numpy.random.default_rng(0).bytes(3 * size[0] * size[1]), b""), 1, folder.vision)


def scaled(rgb, size):
    import torch

    return torch.tensor(numpy.array(PIL.Image.frombytes("RGB", size, rgb))).permute(2, 0, 1) / 127.5 - 1


@pytest.mark.slow
def test_phi_arranges_its_tiles_as_optimum_does(tmp_path):
    import torch
    from optimum.intel.openvino.modeling_visual_language import _OVPhi3VisionForCausalLM

    torch.manual_seed(0)
    kernel, matrix = torch.randn(1024, 3, 14, 14) / 24, torch.randn(4096, WIDTH) / 64
    reference = object.__new__(_OVPhi3VisionForCausalLM)
    reference.sub_GN, reference.glb_GN = torch.randn(1, 1, 1, 4096), torch.randn(1, 1, 4096)
    reference.vision_projection = lambda features: features @ matrix

    def tower(pixels):
        return torch.conv2d(pixels, kernel, stride=14).flatten(2).transpose(1, 2)

    folder = toy_export(
        tmp_path,
        {"model_type": "phi3_v", "sub_GN": reference.sub_GN.tolist(), "glb_GN": reference.glb_GN.tolist()},
        {"num_crops": 4, "image_mean": HALVES, "image_std": HALVES},
        vision_embeddings=(tower, {"pixel_values": torch.zeros(1, 3, 336, 336)}),
        vision_projection=(reference.vision_projection, {"input": torch.zeros(1, 2, 4096)}),
    )
    encoder = load_encoder(folder, "CPU", EXACT)
    for image in (noise_for(folder, size) for size in [(300, 200), (100, 320), (900, 100)]):
        canvas = scaled(image.rgb, (image.width, image.height))
        overview = torch.nn.functional.interpolate(canvas[None], (336, 336), mode="bicubic")
        tiles = torch.stack([tile for band in canvas.split(336, 1) for tile in band.split(336, 2)])
        features = tower(torch.cat([overview, tiles]))[None].numpy()
        expected = reference.hd_feature_transform(features, [(image.height, image.width)])
        numpy.testing.assert_allclose(encoder.encode(image), expected, atol=1e-3)


@pytest.mark.slow
def test_minicpm_places_its_patches_as_optimum_does_and_frames_its_tiles(tmp_path):
    import torch
    from optimum.intel.openvino.modeling_visual_language import _OVMiniCPMVForCausalLM

    torch.manual_seed(0)
    kernel, queries = torch.randn(WIDTH, 3, 14, 14) / 24, torch.randn(4, WIDTH)
    places, table = torch.randn(49, WIDTH), torch.randn(5, WIDTH)

    def tower(pixel_values, patch_attention_mask, position_ids):
        patches = torch.conv2d(pixel_values, kernel, stride=14).flatten(2).transpose(1, 2)
        return (patches + places[position_ids]) * patch_attention_mask.transpose(1, 2)

    def resampler(image_feature, pos_embed, key_padding_mask):
        keys = image_feature + pos_embed.transpose(0, 1)
        return (queries @ keys.transpose(1, 2) - key_padding_mask[:, None] * 1e9).softmax(-1) @ image_feature

    marks = {mark: token for token, mark in enumerate(["<image>", "</image>", "<slice>", "</slice>", "\n"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(marks)).save(str(tmp_path / "tokenizer.json"))
    vision, two, ids = {"patch_size": 14, "image_size": 98}, torch.ones(1, 2), torch.zeros(1, 2, dtype=torch.int64)
    patches = {"pixel_values": torch.zeros(1, 3, 14, 28), "patch_attention_mask": two[None], "position_ids": ids}
    features = {"image_feature": torch.zeros(1, 2, WIDTH), "pos_embed": torch.zeros(2, 1, WIDTH)}
    folder = toy_export(
        tmp_path,
        {"model_type": "minicpmv", "version": 2.6, "query_num": 4, "hidden_size": WIDTH, "vision_config": vision},
        {"scale_resolution": 70, "max_slice_nums": 9, "norm_mean": HALVES, "norm_std": HALVES},
        vision_embeddings=(tower, patches),
        resampler=(resampler, features | {"key_padding_mask": two}),
        text_embeddings=(lambda ids: table[ids], {"input": ids}),
    )
    reference = object.__new__(_OVMiniCPMVForCausalLM)
    reference.config = SimpleNamespace(patch_size=14, vision_config=SimpleNamespace(**vision))
    reference.embed_dim, reference.max_size = WIDTH, (0, 0)
    reference.vision_embeddings = lambda **inputs: [tower(**inputs).numpy()]
    reference.resampler = lambda **inputs: resampler(**inputs).numpy()

    image = noise_for(folder, (150, 110))
    assert image.tiling.grid == (2, 2)
    canvas = scaled(image.rgb, (image.width, image.height))
    tiles = [
        scaled(image.overview, image.tiling.overview),
        *(t for band in canvas.chunk(2, 1) for t in band.chunk(2, 2)),
    ]
    lines = [torch.cat(tile.split(14, 1), 2) for tile in tiles]
    grids = torch.tensor([tile.shape[1:] for tile in tiles]) // 14
    ((whole, one, two, three, four),) = reference.get_vision_embeddings([lines], tgt_sizes=[grids])
    start, end, left, right, newline = table[:, None]
    rows = [[left, first, right, left, second, right] for first, second in ((one, two), (three, four))]
    expected = torch.cat([start, whole, end, *rows[0], newline, *rows[1]])
    numpy.testing.assert_allclose(load_encoder(folder, "CPU", EXACT).encode(image), expected, atol=1e-3)
