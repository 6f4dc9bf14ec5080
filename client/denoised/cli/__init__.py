"""The `denoised` command."""

import sys

__all__ = ["main"]


def main() -> None:
    try:
        # In here, so that a Ctrl-C during the imports prints no traceback either.
        from denoised.cli.app import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
