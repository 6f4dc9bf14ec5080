"""The scheduler, the KV pages and the step. No redis."""
