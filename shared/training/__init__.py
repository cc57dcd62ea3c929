"""The training loop that jobs share, on one device or several."""
