"""The real worker, with the engine of `scripted.py` as its child."""

import sys
import time

from denoised.worker.service.__main__ import main
from denoised.worker.text.frontend import Frontend
from tests.support.scripted import SLOW_TO_OPEN


def _open(self, command, *, really=Frontend.open, **options):
    if command.user == SLOW_TO_OPEN:
        time.sleep(3600)
    return really(self, command, **options)


if __name__ == "__main__":
    Frontend.open = _open
    sys.exit(main("tests.support.scripted"))
