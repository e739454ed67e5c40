"""The stages of a conversion. Each runs in a process of its own, and only these may import PyTorch."""
