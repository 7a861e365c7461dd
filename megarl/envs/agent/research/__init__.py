"""The search and visit tools of the research agent."""
