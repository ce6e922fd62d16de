"""The tool calls of Gemma 4, whose arguments are like JSON with bare keys and another quotation mark."""
