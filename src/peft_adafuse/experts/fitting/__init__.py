"""Fits both routers to examples: the user's, or those that the experts write."""
