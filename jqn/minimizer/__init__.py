"""The iteration that every method runs, warm starts, and the trace."""
