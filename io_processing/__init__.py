"""Conversations to token ids and token ids to replies, without I/O."""
