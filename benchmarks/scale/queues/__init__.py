"""One file for each job queue. `trial.py` says what each provides."""
