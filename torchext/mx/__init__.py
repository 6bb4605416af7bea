"""Where whole modules that were pickled look for their classes."""
