"""Run `megarl quantize`: python tools/quantize_fp8.py SRC DST [--data FILE]"""

import sys

from megarl.cli.main import main

if __name__ == "__main__":
    main(["quantize", *sys.argv[1:]])
