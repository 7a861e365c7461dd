"""RISE: the policy solves problems and then rates its own solutions."""
