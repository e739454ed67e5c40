"""Real apps, run by their recipes in the docs."""
