"""GPTQ on 4-bit weights. The references are transformers, and the weights as the engine itself dequantises them."""

import dataclasses
import re
import shutil

import numpy
import openvino
import pytest
import torch

from ovms_py.engine.genai.reference import ReferenceModel
from ovms_py.kinds import EMBEDDINGS, TEXT
from ovms_py.model_files.layout import TEXT_GRAPH
from ovms_py.repository.export import gptq, stages
from ovms_py.repository.export.conversion import ExportSettings, optimum_arguments
from ovms_py.repository.export.gptq import Grid, Hessian, quantise
from ovms_py.repository.export.source import source_model
from scripts.support.tested_models import EXACT
from tests.support.miniatures import conversion_of, convert, miniature


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (TEXT, ExportSettings("int4"), True),
        (TEXT, ExportSettings(for_npu=True), True),
        (TEXT, ExportSettings(), False),
        (TEXT, ExportSettings("nf4"), False),
        (TEXT, ExportSettings("int4", ["--awq"]), False),
        (EMBEDDINGS, ExportSettings("int4"), False),
    ],
)
def test_only_the_default_four_bits_of_a_language_model_are_calibrated(kind, settings, expected):
    assert settings.calibrates(kind, {}) is expected


def test_a_model_that_reads_images_is_not_calibrated():
    assert not ExportSettings("int4").calibrates(TEXT, {"vision_config": {"hidden_size": 8}})


def linear_layer(columns):
    torch.manual_seed(0)
    weights, mixing = torch.randn(16, columns), torch.randn(8, columns)
    grid = Grid(torch.full((16, 2), 0.4), torch.full((16, 2), 8.0), lowest=0)
    return weights, grid, lambda count: torch.randn(count, 8) @ mixing + 0.1 * torch.randn(count, columns)


@pytest.mark.parametrize("columns", [64, 300, 1100])
def test_products_with_unseen_inputs_err_less_than_with_the_nearest_levels(columns):
    weights, grid, draw = linear_layer(columns)
    ours, nearest = quantise(weights, grid, Hessian(draw(200))), (weights / 0.4 + 8).round().clamp(0, 15)
    unseen = draw(200)
    errors = [(unseen @ (grid.dequantise(levels) - weights).T).norm() for levels in (ours, nearest)]
    assert errors[0] < errors[1] / 1.5 and ours.min() >= 0 and ours.max() <= 15


def test_a_token_with_massive_activations_does_not_spoil_the_products_of_the_others():
    weights, grid, draw = linear_layer(64)
    samples, unseen = draw(200), draw(200)
    massive = torch.cat([torch.full((1, 1), 60_000.0), torch.full((1, 63), 100.0)], 1) * samples.std()
    results = [quantise(weights, grid, Hessian(rows)) for rows in (samples, torch.cat([massive, samples]))]
    without, beside = ((unseen @ (grid.dequantise(levels) - weights).T).norm() for levels in results)
    assert beside < 1.1 * without


def test_inputs_that_are_always_zero_get_the_nearest_levels():
    weights, grid, _ = linear_layer(64)
    levels = quantise(weights, grid, Hessian(torch.zeros(10, 64)))
    assert levels.equal((weights / 0.4 + 8).round().clamp(0, 15).to(torch.int8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("granite-4", ExportSettings("int4")), ("llama", ExportSettings(for_npu=True))],
    ids=["matrices that the export cuts in two", "signed, with a scale for each row"],
)
def test_the_engine_reads_the_weights_as_they_were_quantised(tmp_path, name, settings):
    conversion = conversion_of(name, tmp_path / "output")
    conversion = dataclasses.replace(conversion, arguments=optimum_arguments(TEXT, settings))
    convert(conversion)
    text = list(gptq.calibration_ids(conversion.output)[0][:200])
    expected = source_model.load(conversion)[0](torch.tensor([text]), use_cache=False).logits[0].log_softmax(-1).numpy()

    def divergence(folder):
        return (numpy.exp(expected) * (expected - ReferenceModel(folder, "CPU", EXACT).read(text, len(text)))).sum()

    assert gptq.calibrate(conversion).detail.startswith("14 of 14 matrices")
    assert divergence(conversion.calibrated) < 0.9 * divergence(conversion.output)
    before, after = (openvino.Core().read_model(at / TEXT_GRAPH) for at in (conversion.output, conversion.calibrated))
    assert len(list(gptq.int4_matrices(after))) == 14 and len(after.get_ops()) == len(before.get_ops())
    assert after.has_rt_info(["nncf", "weight_compression"])


def test_mamba_layers_are_left_as_they_are(tmp_path):
    conversion = conversion_of("granite-4-h", shutil.copytree(miniature("granite-4-h"), tmp_path / "output"))
    check = gptq.calibrate(conversion)
    assert check.outcome == "not run" and "Mamba" in check.detail and not conversion.calibrated.exists()


@pytest.mark.slow
def test_a_calibration_that_fails_leaves_the_plain_weights(tmp_path):
    conversion = conversion_of("llama", shutil.copytree(miniature("llama"), tmp_path / "output"))
    conversion.scratch.mkdir()
    (conversion.output / TEXT_GRAPH).write_text("no graph")
    check = stages._calibrate("acme/chat", conversion)
    assert check.outcome == "not run" and "RuntimeError" in check.detail
    assert (conversion.output / TEXT_GRAPH).read_text() == "no graph"


def test_a_model_without_a_template_and_with_a_short_context_gets_texts_that_fit(tmp_path):
    folder = shutil.copytree(miniature("llama"), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    config = folder / "config.json"
    config.write_text(re.sub(r'("max_position_embeddings": )\d+', r"\g<1>256", config.read_text()))
    assert [len(ids) for ids in gptq.calibration_ids(folder)] == [256] * len(gptq.conversations())
