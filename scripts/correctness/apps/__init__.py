"""Real apps, run by their recipes in docs/clients.md."""
