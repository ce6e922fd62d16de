"""The HTTP API. Each OpenAI or Anthropic route has a request body class and a response writer."""
