"""Ollama's API, for the apps that speak nothing else."""
