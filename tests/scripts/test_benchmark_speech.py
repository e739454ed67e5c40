import numpy as np
import pytest

from scripts.speed.speech import benchmark, clips
from scripts.speed.timings import SERVER
from scripts.support.command import ScriptError
from scripts.support.speech import wav


def test_recordings_are_the_files_that_have_a_transcript(tmp_path):
    (tmp_path / "lone.wav").write_bytes(wav(np.zeros(100, np.float32)))
    with pytest.raises(ScriptError, match="no recording with a transcript"):
        clips.recordings(tmp_path)
    (tmp_path / "one.wav").write_bytes(wav(np.zeros(16_000, np.float32), rate=8000))
    (tmp_path / "one.txt").write_text("Hello.")
    assert [(clip.text, clip.seconds) for clip in clips.recordings(tmp_path)] == [("Hello.", 2)]


@pytest.mark.slow  # the normalizer is slow to import
def test_the_report_counts_wrong_words_and_not_their_spelling():
    work = [clips.Clip("Wait for twelve minutes.", b"", 3), clips.Clip("It is not yet very warm.", b"", 3)]
    measured = {
        SERVER: benchmark.Readings([1, 1], [" wait for 12 minutes", "It isn't yet very warm!"]),
        "peer": benchmark.Readings([4, 4], ["Wait for 20 minutes.", "It is yet very warm."]),
    }
    rows = [
        [cell.strip() for cell in row.split("|")[1:-1]] for row in benchmark.report("x", work, measured).split("\n")
    ]
    assert rows[2:] == [[SERVER, "1.000", "0.0", ""], ["peer", "4.000", "20.0", "0.250 (0.25 to 0.25)"]]
