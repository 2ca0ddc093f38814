"""Compares an engine with the stock model before it serves anyone."""
