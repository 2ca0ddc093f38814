"""OpenAI's protocol: from a request's body to jobs, and from their tokens to the response."""
