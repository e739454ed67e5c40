import os
import subprocess
import sys

import pytest

# GenAI initialises the library a second time. The pages that are freed first draw its new tables to another address.
PROGRAM = """
import mmap, sys
from ovms_py.engine.genai.speech.espeak import count_phonemes, load_espeak
pages = [mmap.mmap(-1, 4096) for _ in range(8000)]
library = load_espeak()
if sys.argv[1] == "after a phrase":
    count_phonemes("Hi.", "en-us")
if sys.argv[1] != "never":
    pages.clear()
    library.espeak_Initialize(2, 0, None, 0x8000)
print(count_phonemes("The kitchen light is on.", "en-us"))
"""


def count(when):
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "4096"}  # so that glibc unmaps what is freed
    command = [sys.executable, "-c", PROGRAM, when]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True, timeout=60).stdout)


@pytest.mark.parametrize("when", ["at once", "after a phrase"])
def test_no_freed_table_is_read_once_the_engine_has_initialised_the_library_again(when):
    assert count(when) == count("never") > 15
