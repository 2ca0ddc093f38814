"""OpenAI's Responses API, without stored state. A request becomes a chat, and that chat's answer becomes items."""
