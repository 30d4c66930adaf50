"""Device code that the families share."""
