"""The tool-using agent: its environment, prompts, tool-call formats and tools."""
