"""The step loop (`core.py`), the scheduler and the KV pages. No redis."""
