from ovms_py.gguf_metadata import read_metadata

__all__ = ["read_metadata"]
