"""Conversations: the `serve`, `generate` and `chat` commands."""
