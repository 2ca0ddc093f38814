"""How chats reach a chat template, for the server and the readers of examples alike."""
