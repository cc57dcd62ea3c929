"""The training stages: error-compensated rounding, block by block, then end to end."""
