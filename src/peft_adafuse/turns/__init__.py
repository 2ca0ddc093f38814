"""The turn router: it finds the turns of a chat, reads each alone on the bare base, and picks one expert."""
