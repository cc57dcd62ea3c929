"""Train a DFlash drafter that speeds up a model, and prove it by real decoding."""
