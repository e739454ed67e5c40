"""Vision-language exports, which the engine would serve only from text, made to take the server's token ids."""
