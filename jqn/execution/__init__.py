"""Running a minimizer: the drivers, batches, callbacks and the progress bar."""
