"""What a fit minimises: a loss, constraints on the factors, and penalties."""
