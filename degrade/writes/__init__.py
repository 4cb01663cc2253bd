"""Keys and claims: what lets a write run at most once."""
