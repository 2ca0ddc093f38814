"""Writes grammars for structured output and tool calls, in llguidance's Lark syntax."""
