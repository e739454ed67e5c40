import itertools

import numpy
import pytest

from ovms_py.engine.protocol import FRAME, SAMPLE_RATE, AlignedWord
from ovms_py.speech.transcription.windows import Recording

SURE, LIKELY, SILENT = 0.99, 0.7, 0.01


def recording(*stretches):
    """Of (seconds, probability of speech). It is as loud as it is likely to be speech."""
    parts = [numpy.full(round(seconds * SAMPLE_RATE / FRAME), value, numpy.float32) for seconds, value in stretches]
    probabilities = numpy.concatenate(parts)
    samples = (probabilities[:, None] * numpy.resize(numpy.float32([1, -1]), FRAME)).ravel()
    return Recording(samples[:-100], probabilities)


@pytest.mark.parametrize("seconds", [1, 29, 30.5, 31, 61, 600])
@pytest.mark.parametrize("pause", [0, 0.3, 5])
def test_each_frame_of_speech_is_in_one_window_and_cuts_fall_in_pauses(seconds, pause):
    whole = recording((3, SILENT), *[(seconds / (1 + seconds // 7), SURE), (pause, SILENT)] * int(1 + seconds // 7))
    windows = list(whole.windows())
    frames = numpy.concatenate([window.frames for window in windows])
    assert (numpy.diff(frames) > 0).all()
    assert set(numpy.flatnonzero(whole.probabilities > 0.5)) <= set(frames)
    assert all(window.speech_seconds > 0 and len(window.samples()) <= 30 * SAMPLE_RATE for window in windows)
    assert not pause or all(whole.probabilities[window.frames[0]] < 0.5 for window in windows)


def test_a_long_pause_is_left_out_and_a_short_one_kept():
    (window,) = recording((9, SILENT), (1, SURE), (1.5, SILENT), (1, SURE), (60, SILENT), (1, SURE)).windows()
    assert window.seconds == pytest.approx(3 + 1.5 + 3 * 0.4, abs=0.1)


def test_what_is_in_doubt_counts_only_beside_speech_or_once_it_is_accepted():
    whole = recording((2, SURE), (0.5, SILENT), (0.3, LIKELY), (9, SILENT), (0.3, LIKELY), (9, SILENT), (0.06, SURE))
    assert [window.speech_seconds for window in whole.windows()] == [pytest.approx(2.3, abs=0.05)]
    (doubtful,) = whole.doubtful()
    whole.accept(doubtful)
    assert [window.speech_seconds for window in whole.windows()] == [pytest.approx(2.6, abs=0.05)]


def test_words_get_the_times_of_the_recording_and_keep_out_of_its_pauses():
    (window,) = recording((10, SILENT), (1, SURE), (49, SILENT), (1, SURE), (5, SILENT)).windows()
    # In the window the speech is at 0.4 to 1.4 and at 2.2 to 3.2.
    spans = [(0, 0.9), (0.9, 1.2), (2.0, 2.0), (2.3, 2.7), (2.7, 3.6)]
    times = window.locate([AlignedWord("", (), *span) for span in spans])
    expected = [10, 10.5, 10.5, 11, 60, 60, 60.1, 60.5, 60.5, 61]
    assert list(itertools.chain(*times)) == pytest.approx(expected, abs=0.08)
