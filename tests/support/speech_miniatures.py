"""Miniatures of speech models, with their exports in fp32. They are shared: copy one before changing it."""

import hashlib
import sys
import warnings
from dataclasses import replace
from unittest import mock

from ovms_py.kinds import TEXT_TO_SPEECH
from ovms_py.model_files.text import read_json
from ovms_py.repository.export.conversion import Conversion, ExportSettings, optimum_arguments
from scripts.support.checkout import ROOT
from tests.support.miniatures import built_once

_RECIPE = (ROOT / "scripts/support/miniature_speech.py", ROOT / "ovms_py/repository/export/speech/convert.py")
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _RECIPE)).hexdigest()[:6]


def speecht5_source(dropout=0.0):
    """The folders of the model and of its vocoder. Without dropout it always speaks the same."""

    def save(folder):
        from scripts.support.miniature_speech import save_speecht5

        save_speecht5(folder / "model", folder / "vocoder", dropout)

    folder = built_once(f"speecht5-{dropout}-{_DIGEST}", "source", save)
    return folder / "model", folder / "vocoder"


def speecht5(dropout=0.0):
    """The OpenVINO folder."""
    return built_once(f"speecht5-{dropout}-{_DIGEST}", "openvino", lambda to: convert(speecht5_conversion(to, dropout)))


def speecht5_conversion(output, dropout):
    model, vocoder = speecht5_source(dropout)
    return replace(conversion_of(TEXT_TO_SPEECH, model, output), vocoder=vocoder)


def conversion_of(kind, source, output, weight_format="fp32"):
    arguments = optimum_arguments(kind, ExportSettings(weight_format), read_json(source / "config.json"))
    conversion = Conversion(kind, source, output, arguments)
    conversion.scratch.mkdir(exist_ok=True)
    return conversion


def convert(conversion):
    """The exporter's own stage, run in this process."""
    from ovms_py.repository.export.speech.convert import convert

    with mock.patch.object(sys, "argv"), warnings.catch_warnings(action="ignore"):
        convert(conversion)
