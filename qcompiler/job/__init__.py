"""What every command shares: opening, the split of the data, verifying, the result, and writing it."""
