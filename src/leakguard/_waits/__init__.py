"""Who waits for whom, and the proof that a task is stuck."""
