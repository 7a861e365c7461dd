"""Every runtime patch to a dependency, each with its reason."""
