"""Which models are loaded, and what every loaded model has."""
