"""Training: data, optimizers, schedules, the loop and saved runs."""
