"""One job: its set-up, preprocessing, sweeps, progress and interrupts."""
