"""OpenAI's protocols, and the routes that answer in their manner."""
