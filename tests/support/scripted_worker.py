"""The real worker, with the engine of `scripted.py` as its child."""

import sys

from denoised.worker.service.__main__ import main

if __name__ == "__main__":
    sys.exit(main("tests.support.scripted"))
