"""The ways to choose tokens. Each is a job for the scheduler, and `runtime.generate` picks among them."""
