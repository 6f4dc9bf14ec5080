"""Compares decoding settings on a file of prompts, through a running queue.

`examples.py` reads the file, `trials.py` chooses the settings and runs them, and `figures.py` turns
the replies into speeds and qualities with their intervals.
"""
