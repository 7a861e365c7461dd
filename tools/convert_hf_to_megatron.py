"""Run `megarl convert --to megatron`: python tools/convert_hf_to_megatron.py SRC DST [--dtype ...] [--verify]"""

import sys

from megarl.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:], "--to", "megatron"])
