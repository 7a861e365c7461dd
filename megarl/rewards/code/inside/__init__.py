"""The code that runs in a sandbox. It is mounted there alone, so it imports only itself and the standard library.

`runner.py` runs the response's program, and `checker.py` runs tests that call it from a second sandbox. Nothing that
the runner says is trusted, since the program shares its process.
"""
