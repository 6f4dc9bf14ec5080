"""The queue side of a worker: claim, lease, publish, drain. No torch."""
