"""Saved things: checksummed bundles of arrays, in a folder or at a URL."""
