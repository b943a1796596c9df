"""Every feature at three sizes, on inputs unlike the headline ones."""
