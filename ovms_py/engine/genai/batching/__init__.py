"""The continuous-batching back end, for CPUs and GPUs: all running sequences share each step."""
