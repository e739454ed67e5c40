"""Runs in faster-whisper's own Python. It reads pickled wav files, and writes a line of JSON for each."""

import inspect
import io
import json
import pickle
import sys

from faster_whisper import BatchedInferencePipeline, WhisperModel


def main(model_name: str, settings: str) -> None:
    options = json.loads(settings)
    of_model = options.keys() & inspect.signature(WhisperModel).parameters
    model = WhisperModel(model_name, **{name: options.pop(name) for name in of_model})
    pipeline = BatchedInferencePipeline(model) if "batch_size" in options else model
    while True:  # until it is killed
        segments, _ = pipeline.transcribe(io.BytesIO(pickle.load(sys.stdin.buffer)), **options)
        print(json.dumps("".join(segment.text for segment in segments)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
