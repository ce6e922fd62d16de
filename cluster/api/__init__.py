"""The HTTP API: thin adapters for OpenAI's and Anthropic's routes, over one kind of request and reply."""
