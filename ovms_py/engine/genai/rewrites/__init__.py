"""Changed copies of a model's graphs. GenAI loads only from a folder, so each is written to disk and kept."""
