"""Guided generation: a request's demands as a grammar that is known to be safe for the serving pipeline."""

from ovms_py.guidance.guide import Guide

__all__ = ["Guide"]
