"""Voice activity detection with Silero VAD, always on the CPU."""

from pathlib import Path

import numpy
import openvino
from numpy.lib.stride_tricks import sliding_window_view

from ovms_py.engine.protocol import FRAME, Samples

_CONTEXT = 64  # samples of the frame before, which the model takes with each
_USUAL_LEVEL, _MOST_GAIN = 0.05, 100  # the first is an RMS
_CLICK, _GAIN_REACH = 2, 45  # frames


class VoiceDetector:
    def __init__(self, file: Path) -> None:
        properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        core = openvino.Core()
        self._request = core.compile_model(core.read_model(file.read_bytes()), "CPU", properties).create_infer_request()

    def probabilities(self, samples: Samples) -> Samples:
        """Of speech, in each frame. The last may be a part of one."""
        frames = numpy.pad(samples - samples.mean(), (0, -len(samples) % FRAME)).reshape(-1, FRAME)
        levelled = numpy.pad((frames * _gains(frames)[:, None]).ravel().clip(-1, 1), (_CONTEXT, 0))
        state = numpy.zeros((1, 1, 128), numpy.float32)
        inputs = sliding_window_view(levelled, _CONTEXT + FRAME)[::FRAME].copy()
        return numpy.asarray(self._request.infer({"input": inputs, "h": state, "c": state})["speech_probs"])


def _gains(frames: Samples) -> Samples:
    """The model misses quiet speech, so each frame is raised until the loudest near it is at the usual level."""

    def around(values: Samples, reach: int) -> Samples:
        return sliding_window_view(numpy.pad(values, reach), 2 * reach + 1)

    levels = numpy.median(around(frames.std(axis=1), _CLICK), axis=1)
    loudest = around(levels, _GAIN_REACH).max(axis=1)
    return numpy.asarray(_USUAL_LEVEL / loudest.clip(_USUAL_LEVEL / _MOST_GAIN, _USUAL_LEVEL), numpy.float32)
