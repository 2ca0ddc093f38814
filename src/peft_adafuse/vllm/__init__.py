"""The plug-in that serves an adapter on vLLM."""
