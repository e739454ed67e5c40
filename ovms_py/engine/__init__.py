"""Inference, in a worker process for each model: a step holds the GIL for seconds, and a fault can be fatal."""
