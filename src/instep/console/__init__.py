"""What the user sees while a job runs: messages, notices and progress."""
