"""The `code` reward, which runs a response's program against its problem's tests.

`programs.py` finds the program and `suites.py` the tests. `grading.py` runs one against the other, in sandboxes from
`sandbox.py`. The code that runs in a sandbox is in `inside/`.
"""
