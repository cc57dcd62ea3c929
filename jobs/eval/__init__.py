"""Score a model's answers to your rows, alone or against another model."""
