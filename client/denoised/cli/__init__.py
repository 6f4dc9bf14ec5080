"""The `denoised` command."""

from denoised.cli.app import main

__all__ = ["main"]
