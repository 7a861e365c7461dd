"""The environment that trains a user's own agent, which calls the policy through the endpoint."""
