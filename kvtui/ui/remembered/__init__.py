"""What the app keeps from one run to the next. Pipes, `eval` and `bench` never read it."""
