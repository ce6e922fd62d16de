"""Chats: from messages to a prompt and a grammar, and from a reply's text to reasoning and tool calls."""
