"""Reads existing LoRAs, and makes experts of them."""
