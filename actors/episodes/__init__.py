"""Runs episodes beside an engine: their conversations, their worker processes and the OpenAI endpoint."""
