"""The advantage estimators, one file for each method."""
