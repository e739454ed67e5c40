"""One switch for long runs of the property tests."""

import os

from hypothesis import settings


def fuzzed(usual):
    """Settings for `usual` examples, or for as many as FUZZ_EXAMPLES says."""
    return settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", usual)))
