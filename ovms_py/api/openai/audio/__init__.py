"""OpenAI's audio routes: transcription, translation and speech."""
