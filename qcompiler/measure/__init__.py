"""How far a model is from float, why, and what to make of that."""
