"""The tool-using agent."""
