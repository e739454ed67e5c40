"""The benchmark of speech, beside faster-whisper and whisper.cpp."""
