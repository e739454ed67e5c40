"""Guided generation: which grammar a request gets, and the pre-flight that each new one must pass."""
