"""`denoised bench`: load on a running queue, and what it did with it."""
