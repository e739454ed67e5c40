"""Python packages that cannot be dependencies, and are fetched when a model needs them."""
