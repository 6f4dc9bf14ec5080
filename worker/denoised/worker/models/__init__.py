"""One transformer, and a short description of each family."""
