"""The sources that the loop takes its rows from. `megarl.config.row_sources` lists them, and says how to add one."""
