"""The SGLang engine.

`engine.py` turns the `Engine` interface into SGLang's HTTP routes, and `client.py` sends the requests and watches for a
hang. `server.py` starts and ends the subprocess, whose entry point is `main.py`. A server that spans nodes has
such a subprocess on each, and `followers.py` handles those after the first.
"""
