"""Converting a GGUF file that the engine's own reader would refuse or misread.

The result is a folder like any export. `decoder.py` builds its graph from the file's header, `weights.py` copies the
weights into it, and `store.py` keeps it. None of that needs PyTorch, and the file itself is only read.
"""
