"""The one loop that serves every method: requests in, packed forward passes, results out."""
