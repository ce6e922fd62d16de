"""The tool calls of Qwen3-Coder and Qwen3.5, which write each argument between tags."""
