"""`instep plan`: a job's memory under each strategy."""
