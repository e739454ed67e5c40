"""What a speech model needs besides its graphs: voices, lexicons, a vocoder, a voice detector and settings."""

import logging
import math
from pathlib import Path

from ovms_py.errors import SetupError
from ovms_py.kinds import SPEECH_TO_TEXT, Kind, describes_kokoro, describes_speecht5, describes_whisper
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import DECODER_GRAPH, LEXICONS
from ovms_py.packages import voice_detector
from ovms_py.repository.export.conversion import ExportSettings
from ovms_py.repository.export.speech import kokoro, whisper
from ovms_py.repository.pull.sources import Source, find_source
from ovms_py.repository.pull.staging import Download
from ovms_py.speech.extra import require_extra

logger = logging.getLogger(__name__)

VOCODER = "microsoft/speecht5_hifigan"  # the one that SpeechT5 was published with

_FAMILIES = {"kokoro": describes_kokoro, "speecht5": describes_speecht5, "whisper": describes_whisper}
_ONNX_FORMATS = ("fp16", "fp32")


def family(download: Download) -> str | None:
    """Of a source whose config.json was fetched. The names are those of --model_type."""
    config = ModelFolder(download.folder).config
    return next((name for name, describes in _FAMILIES.items() if describes(config)), None)


def is_kokoro(download: Download) -> bool:
    download.fetch({"config.json"} & download.files.sizes.keys())
    return family(download) == "kokoro"


def refuse_unfit(source: Source, download: Download, kind: Kind) -> None:
    """Also a model of another kind, if the flags say that it is a speech model."""
    name, found, asked = source.name, family(download), source.export.model_type
    if asked and asked != found:
        raise SetupError(f"{name} is no {asked} model. Leave out --model_type: its config.json tells the type.")
    if kind.is_speech and not found:
        served = "Whisper is" if kind == SPEECH_TO_TEXT else "Kokoro and SpeechT5 are"
        raise SetupError(f"{name} cannot be served for {kind.name}: only {served}, and its config.json says otherwise.")
    if found and not (kind.is_speech and (found == "whisper") == (kind == SPEECH_TO_TEXT)):
        raise SetupError(f"{name} is a {found} model, which cannot be served for {kind.name}. Leave out --task.")
    if found:
        require_extra(name)
    if source.export.vocoder and (found != "speecht5" or download.files.is_openvino):
        logger.warning("--vocoder is ignored: it is only for converting SpeechT5.")


def refuse_beyond_onnx(name: str, settings: ExportSettings) -> None:
    if settings.for_npu:  # its pipeline pads the phonemes, and needs their durations to cut that from the sound
        raise SetupError(f"{name} lacks an output that an NPU needs. Pull hexgrad/Kokoro-82M, or use another device.")
    if settings.extra_arguments or settings.weight_format not in (None, *_ONNX_FORMATS):
        raise SetupError(
            f"{name} is in ONNX's format, from which only {' and '.join(_ONNX_FORMATS)} weights are made.\n"
            "Leave out the flags for quantisation, or pull hexgrad/Kokoro-82M."
        )


def voices(download: Download, suffix: str = ".bin") -> list[str]:
    """Refuses a Kokoro that has none. SpeechT5 has one built in."""
    files = download.files
    names = [name for name in files.sizes if name.rpartition("/")[0] == kokoro.VOICES and name.endswith(suffix)]
    if family(download) != "kokoro":
        return names
    if suffix == ".bin":  # the copy for ONNX also has a voice of an earlier Kokoro
        names = [name for name in names if files.size_of([name]) == 4 * math.prod(kokoro.VOICE_SHAPE)]
    if not names:
        raise SetupError(
            f"{files.name} has no usable {kokoro.VOICES}/*{suffix}, and Kokoro cannot speak without a voice.\n"
            "If a mirror left them out, set HF_ENDPOINT to the hub itself. Or pull a local copy that has them."
        )
    return names


def vocoder_source(source: Source, scratch: Path) -> Source:
    """`scratch` is a folder with no models in it."""
    return find_source(source.export.vocoder or VOCODER, scratch, "vocoder")


def refuse_unfit_vocoder(vocoder: Download, model: Download) -> None:
    config, name = ModelFolder(vocoder.folder).config, vocoder.files.name
    if config.get("model_type") not in ("hifigan", "speecht5_hifigan"):
        raise SetupError(f"{name} is no vocoder for SpeechT5. Give --vocoder one such as {VOCODER}.")
    reads, written = config.get("model_in_dim", 80), ModelFolder(model.folder).config.get("num_mel_bins", 80)
    if reads != written:
        raise SetupError(f"{name} reads {reads} mel bins, and the model writes {written}. Choose another --vocoder.")


def prepare_ready_model(download: Download, model: Path) -> list[str]:
    """Refuses an export that cannot be served, and gives the files that it needs from its subfolders."""
    files = download.files
    if family(download) == "whisper":
        download.fetch([DECODER_GRAPH] if DECODER_GRAPH in files.sizes else [])
        if (graph := download.folder / DECODER_GRAPH).exists() and b"beam_idx" not in graph.read_bytes():
            raise SetupError(
                f"{files.name} is an older export, whose decoder keeps no state, and the engine does not run those.\n"
                "Pull the PyTorch model that it was exported from."
            )
        if voice_detector.FILES.keys() <= files.sizes.keys():
            return list(voice_detector.FILES)
        voice_detector.add_to(model, files.name)
        return []
    names = voices(download)
    if family(download) != "kokoro":
        return names
    if set(LEXICONS) <= files.sizes.keys():
        return [*names, *LEXICONS, *({kokoro.LICENCE} & files.sizes.keys())]
    kokoro.add_lexicons(model, files.name)
    return names


def finish_ready_model(download: Download, model: Path) -> None:
    if family(download) == "whisper":
        whisper.complete_settings(model)
