"""What a grammar is written with: rules, sets of characters, quoted strings and the notation of values."""
