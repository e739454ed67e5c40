"""The one path from a request to its reply, which every protocol takes, streamed or not."""
