"""Audio files, to samples and from them."""
