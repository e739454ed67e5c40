"""How long things take: the code of scripts/benchmark."""
