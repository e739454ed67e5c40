"""Miniatures of vision-language models, exported in fp32 and kept under models/ between runs."""

import hashlib
from pathlib import Path

from ovms_py.kinds import TEXT
from ovms_py.model_files.text import read_json
from ovms_py.repository.export import processor_files
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.stages import ExportSettings, optimum_arguments
from scripts.support import vision_miniatures
from tests.support.miniatures import _kept, convert

_CODE = b"".join(Path(module.__file__).read_bytes() for module in (vision_miniatures, processor_files))
_RECIPE = hashlib.sha256(_CODE).hexdigest()[:8]


def vision_miniature(name):
    """The OpenVINO folder, of a family that the installed transformers exports. Copy it before changing it."""
    return _kept(f"{name}-{_RECIPE}", "openvino", lambda folder: convert(vision_conversion(name, folder)))


def vision_source(name):
    miniature = vision_miniatures.MINIATURES[name]
    return _kept(f"{name}-{_RECIPE}", "source", lambda folder: vision_miniatures.build(miniature, folder))


def vision_conversion(name, output):
    source = vision_source(name)
    arguments = optimum_arguments(TEXT, ExportSettings("fp32"), read_json(source / "config.json"))
    return Conversion(TEXT, source, output, arguments)
