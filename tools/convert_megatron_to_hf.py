"""Run `megarl convert --to hf`: python tools/convert_megatron_to_hf.py SRC DST [--dtype ...] [--verify]"""

import sys

from megarl.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:], "--to", "hf"])
