"""Reads an answer as it is written: its text, its reasoning and its tool calls."""
