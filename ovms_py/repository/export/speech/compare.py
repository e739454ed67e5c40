"""The stage that compares a converted speech model with the reference, and then tries it as it will be served.

It needs no PyTorch. The names of the checks are stored in provenance.json.
"""

import re
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy
import openvino
from numpy.lib.stride_tricks import sliding_window_view
from openvino import opset13

from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.planning.planner import plan_load
from ovms_py.engine.genai.speech.synthesizer import Synthesizer
from ovms_py.engine.genai.speech.whisper import Transcriber
from ovms_py.engine.link import cause
from ovms_py.engine.protocol import Load, Speak, Transcribe
from ovms_py.errors import SetupError
from ovms_py.kinds import SPEECH_TO_TEXT, describes_kokoro
from ovms_py.model_files.layout import DECODER_GRAPH, ENCODER_GRAPH, TEXT_GRAPH
from ovms_py.model_files.provenance import Check
from ovms_py.repository.export.checks.compare import EXACT, lacks_weights, same_next_tokens
from ovms_py.repository.export.checks.samples import Values
from ovms_py.repository.export.conversion import Conversion
from ovms_py.repository.export.speech import samples
from ovms_py.repository.export.speech.samples import Reference
from ovms_py.settings import ModelSettings

_Values = Mapping[str, Values]
_Measure = Callable[[Conversion, _Values], tuple[bool, str]]

# Each limit lies between what quantisation and what a broken conversion were measured to give: see docs/pulling.md.
_MAX_DIVERGENCE, _MAX_LOSSY_DIVERGENCE = 0.1, 0.3
_MIN_WORDS = 0.5  # of the sample's, if the source gets nearly all of them
_UNDERSTOOD = 0.8  # of the sample's tokens. A fine-tune for another language may get none
_SILENCE = 1e-4
_WINDOW, _BANDS = 1024, 24


def compare(conversion: Conversion) -> list[Check]:
    reference = Reference.load(conversion)
    if reference.missing:
        return [lacks_weights(conversion, reference.missing)]
    measures, trial = _measures(conversion)
    checks = [
        Check(name, "not run", f"PyTorch cannot run the source ({reference.error})")
        if reference.error
        else _check(name, measure, conversion, reference)
        for name, measure in measures.items()
    ]
    if not any(check.outcome == "failed" for check in checks):
        checks.append(_check("pipeline", trial, conversion, reference))
    return checks


def _measures(conversion: Conversion) -> tuple[dict[str, _Measure], _Measure]:
    if conversion.kind == SPEECH_TO_TEXT:
        return {"next tokens": _next_tokens}, _transcribes
    if describes_kokoro(conversion.source_config):
        return {"sound": _kokoro_sound}, _speaks
    return {"OpenVINO tokenizer": _same_ids, "spectrogram": _spectrogram, "sound": _vocoder_sound}, _speaks


def _check(name: str, measure: _Measure, conversion: Conversion, reference: Reference) -> Check:
    try:
        agrees, detail = measure(conversion, reference.values)
    except (RuntimeError, SetupError) as error:
        agrees, detail = False, f"the converted model does not run: {cause(error)[:300]}"
    return Check(name, "passed" if agrees else "failed", detail)


def _compiled(graph: Path | openvino.Model) -> Any:
    return openvino.Core().compile_model(graph, "CPU", EXACT)


def _next_tokens(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    """One token at a time, so that the decoder's cache counts too."""
    heard = _compiled(conversion.output / ENCODER_GRAPH)(source["features"])[0]
    decoder = _compiled(conversion.output / DECODER_GRAPH)
    request, names = decoder.create_infer_request(), {name for port in decoder.inputs for name in port.names}
    logits, position = [], 0
    for ids in (source["prompt"], *source["words"].reshape(-1, 1, 1)):
        inputs = {"input_ids": ids, "encoder_hidden_states": heard, "beam_idx": numpy.zeros(1, numpy.int32)}
        inputs["cache_position"] = numpy.arange(position, position := position + ids.size)
        logits.append(request.infer({name: inputs[name] for name in names & inputs.keys()})["logits"][0, -1])
    ours = numpy.array(logits)
    return same_next_tokens(conversion, ours - numpy.logaddexp.reduce(ours, axis=1, keepdims=True), source["logits"])


def _transcribes(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    """From the sound to timed words, which also takes the settings and the tokenizer."""
    task = Transcribe(samples.utterance(), "en", aligns=True, max_tokens=40)
    [result] = Transcriber(_as_served(conversion)).complete([task])
    if not source or (source["logits"][:-1].argmax(1) == source["words"]).mean() < _UNDERSTOOD:
        return True, "it runs, but the source is not known to understand the English sample"
    timed = " ".join(word.text for word in result.words)
    said, heard = (re.findall(r"\w+", text.lower()) for text in (samples.SENTENCES, timed))
    right = sum(block.size for block in SequenceMatcher(None, said, heard).get_matching_blocks())
    return right >= _MIN_WORDS * len(said), f"it hears and times {right} of {len(said)} words"


def _kokoro_sound(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    sound = _compiled(conversion.output / TEXT_GRAPH)(samples.kokoro_inputs(conversion.output))[0]
    return _same_sound(conversion, sound, source["sound"])


def _same_ids(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    ids = load_tokenizer(conversion.output).encode(samples.TEXT).input_ids.data
    is_same = ids.tolist() == source["ids"].tolist()
    return is_same, f"{'the same' if is_same else 'other'} ids for {samples.TEXT!a}"


def _spectrogram(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    """Each step gets the source's frames so far, or a small error would grow into other speech."""
    encoded = _compiled(conversion.output / ENCODER_GRAPH)(source["ids"])
    inputs = {"speaker_embeddings": source["speaker"], "beam_idx": numpy.zeros(1, numpy.int32)}
    inputs |= {"encoder_hidden_states": encoded[0], "encoder_attention_mask": encoded[1]}
    decoder = _compiled(_without_dropout(conversion)).create_infer_request()
    fed = numpy.pad(source["frames"][:, 0, -1], ((1, 0), (0, 0)))[None]
    frames = [decoder.infer(inputs | {"inputs_embeds": fed[:, :end]})["spectrum"] for end in range(1, fed.shape[1])]
    ours, theirs = _compiled(conversion.output / "openvino_postnet.xml")(numpy.array(frames))[0], source["spectrogram"]
    return _verdict(conversion, ((ours - theirs) ** 2).mean() / theirs.var(0).mean())


def _without_dropout(conversion: Conversion) -> openvino.Model:
    """An input is kept if a random number is below the rate. So each is made the largest that still keeps it."""
    graph = openvino.Core().read_model(conversion.output / DECODER_GRAPH)
    drawn = 0.99 * conversion.source_config.get("speech_decoder_prenet_dropout", 0.5)
    for node in graph.get_ops():
        if node.get_type_name() == "RandomUniform":
            fixed = opset13.broadcast(opset13.constant(drawn, node.get_element_type()), node.input_value(0))
            node.output(0).replace(fixed.output(0))
    return graph


def _vocoder_sound(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    ours = _compiled(conversion.output / "openvino_vocoder.xml")(source["spectrogram"][None])[0]
    return _same_sound(conversion, ours, source["sound"])


def _speaks(conversion: Conversion, source: _Values) -> tuple[bool, str]:
    """From the text, which also takes the lexicons or the tokenizer."""
    sound = numpy.frombuffer(Synthesizer(_as_served(conversion)).speak(Speak(samples.TEXT, None)).samples, "<f4")
    is_audible = bool(sound.size and sound.std() > _SILENCE)
    return is_audible, "it speaks a sentence" if is_audible else "it makes no sound"


def _as_served(conversion: Conversion) -> LoadPlan:
    return plan_load(
        Load.alone(ModelSettings(conversion.output.name, conversion.output, conversion.kind, "CPU", EXACT))
    )


def _same_sound(conversion: Conversion, ours: Values, theirs: Values) -> tuple[bool, str]:
    """The distance between the spectra, over that of the source's own mean spectrum.

    Two waves of the same speech differ, since Kokoro adds noise, and may round a phoneme's length the other way. So
    each moment is compared with the one that dynamic time warping pairs it with.
    """
    if not 0.8 < ours.size / theirs.size < 1.25:
        return False, f"it has {ours.size} samples, and the source's {theirs.size}"
    ours, theirs = (_spectra(sound.ravel(), floor=theirs.var() / 100) for sound in (ours, theirs))
    totals = numpy.append(0, numpy.full(len(theirs), numpy.inf))
    for spectrum in ours:
        before, totals = totals, numpy.full_like(totals, numpy.inf)
        for index, distance in enumerate(((theirs - spectrum) ** 2).mean(1)):
            totals[index + 1] = distance + min(totals[index], before[index], before[index + 1])
    return _verdict(conversion, totals[-1] / len(theirs) / theirs.var(0).mean())


def _spectra(sound: Values, floor: float) -> Values:
    """The logarithm of the power in bands that widen with the pitch, as hearing does."""
    windows = sliding_window_view(sound, _WINDOW)[:: _WINDOW // 4] * numpy.hanning(_WINDOW)
    power = abs(numpy.fft.rfft(windows)) ** 2 / _WINDOW
    starts = numpy.geomspace(8, _WINDOW // 2, _BANDS, endpoint=False).astype(int)
    return numpy.asarray(numpy.log(numpy.add.reduceat(power, starts, axis=1) + floor))


def _verdict(conversion: Conversion, divergence: float) -> tuple[bool, str]:
    most = _MAX_LOSSY_DIVERGENCE if conversion.is_lossy else _MAX_DIVERGENCE
    return divergence <= most, f"divergence {divergence:.3f}, at most {most}"
