"""The stage that writes a speech model's graphs with optimum-cli, and the files that its pipeline reads beside them."""

import json
from dataclasses import replace
from unittest import mock

from ovms_py.kinds import SPEECH_TO_TEXT, describes_kokoro
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.speech import kokoro, whisper


def convert(conversion: Conversion) -> None:
    if is_kokoro := describes_kokoro(conversion.source_config):
        kokoro.model_class()  # optimum looks for the package when it is imported
    from ovms_py.repository.export import convert as with_optimum

    if is_kokoro:
        # optimum would fetch the lexicons of the day from GitHub, and go on without them if it failed.
        with mock.patch("urllib.request.urlretrieve"):
            return with_optimum.export_weights(conversion)
    if conversion.vocoder:
        vocoder = json.dumps({"vocoder": str(conversion.vocoder)})
        conversion = replace(conversion, arguments=[*conversion.arguments, "--model-kwargs", vocoder])
    with_optimum.convert(conversion)
    if conversion.kind == SPEECH_TO_TEXT:
        whisper.complete_settings(conversion.output)
