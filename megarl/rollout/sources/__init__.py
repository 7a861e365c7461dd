"""The sources that the loop takes its rows from."""
