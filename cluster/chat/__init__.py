"""Renders chats as prompts, builds their grammars, and parses reasoning and tool calls."""
