"""Whether tool calls are right: the code of scripts/bfcl."""
