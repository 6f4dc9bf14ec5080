"""`denoised batch`: a file of jobs, spread over the fleet, with results that survive a kill."""
