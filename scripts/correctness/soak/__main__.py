"""Two long checks. The exit status is 1 if a reply was wrong, lost or hung, or if a process grew after the warm-up.

First many clients send mixed requests, images, disconnects and bad schemas to a server on loopback, while others stall.
Its model plays known replies, and is killed or swapped now and then. Then a real model gets random traffic, and is
compared with its stateful graph.
"""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from scripts.correctness import differential
from scripts.correctness.soak import load
from scripts.support.command import argument_parser, run
from scripts.support.tested_models import pulled


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("soak", __doc__)
    for flag, default, meaning in (
        ("clients", 64, "at once"),
        ("requests", 10_000, "to the playback model; 0 skips that check"),
        ("kills", 4, "of the worker, and as many swaps of the model"),
        ("seconds", 900, "after which the playback check gives up"),
        ("compared", 1000, "requests to the real model; 0 skips that check"),
        ("seed", 0, "of the real model's traffic"),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"{meaning} (default {default})")
    parser.add_argument("--model", type=Path, help="the real model's folder (default SmolLM2-135M)")
    options = parser.parse_args(argv)
    passed = load.check(options) if options.requests else True
    passed &= _compare(options) if options.compared else True
    print("Passed" if passed else "FAILED")
    return int(not passed)


def _compare(options: argparse.Namespace) -> bool:
    passed = True
    for setup, share in differential.SHARES.items():
        started, requests = time.monotonic(), math.ceil(share * options.compared)
        report = differential.compare(options.model or pulled("small"), setup, requests, options.seed)
        print(*report.mismatches, sep="\n", end="", file=sys.stderr)
        print(
            f"{setup}: {len(report.mismatches)} mismatches, largest error {report.largest_error:.5f}, "
            f"{time.monotonic() - started:.0f} s, {dict(report.counts)}",
            flush=True,
        )
        passed &= not report.mismatches
    return passed


if __name__ == "__main__":
    run(main)
