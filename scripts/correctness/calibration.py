"""Converts SmolLM2-135M to 4 bits, and checks that GPTQ leaves it nearer to its source than plain rounding."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from ovms_py.kinds import TEXT
from ovms_py.repository.export import stages
from ovms_py.repository.export.conversion import CALIBRATION, Conversion, ExportSettings, optimum_arguments
from scripts.support.command import argument_parser, run
from scripts.support.tested_models import TESTED

_MOST_DIVERGENCE = 0.06  # rounding to nearest gives 0.071


def main(argv: Sequence[str]) -> int:
    argument_parser("check calibration", __doc__).parse_args(argv)
    source = huggingface_hub.snapshot_download(
        TESTED["small"], allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    arguments = optimum_arguments(TEXT, ExportSettings("int4"))
    with tempfile.TemporaryDirectory() as scratch:
        conversion = Conversion(TEXT, Path(source), Path(scratch, "model"), arguments, calibrates=True)
        details = {check.name: check.detail for check in stages.export(TESTED["small"], conversion)}
    print(details[CALIBRATION], details["next tokens"], sep="\n")
    divergence = re.match(r"divergence ([\d.]+)", details["next tokens"])
    is_nearer = divergence is not None and float(divergence[1]) < _MOST_DIVERGENCE
    return 0 if is_nearer and details[CALIBRATION].startswith("210 of 210 matrices") else 1


if __name__ == "__main__":
    run(main)
