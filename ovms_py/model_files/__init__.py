"""A model on disk. `ModelFolder` reads it, and `Fingerprint` tells whether its files have changed."""
