"""The long checks of `scripts/soak`."""
