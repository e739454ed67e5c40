"""Miniatures of vision-language models, exported in fp32 and kept under models/ between runs."""

import hashlib
from pathlib import Path

from ovms_py.kinds import TEXT
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.conversion import Conversion, ExportSettings, optimum_arguments
from scripts.support import vision_miniatures
from tests.support.miniatures import built_once, convert

_RECIPE = hashlib.sha256(Path(vision_miniatures.__file__).read_bytes()).hexdigest()[:8]


def vision_miniature(name):
    """The OpenVINO folder, of a family that the installed transformers exports. Copy it before changing it."""
    return built_once(f"{name}-{_RECIPE}", "openvino", lambda folder: convert(vision_conversion(name, folder)))


def vision_source(name):
    miniature = vision_miniatures.MINIATURES[name]
    return built_once(f"{name}-{_RECIPE}", "source", lambda folder: vision_miniatures.build(miniature, folder))


def vision_conversion(name, output):
    source = vision_source(name)
    arguments = optimum_arguments(TEXT, ExportSettings("fp32"), read_json(source / "config.json"))
    return Conversion(TEXT, source, output, arguments)
