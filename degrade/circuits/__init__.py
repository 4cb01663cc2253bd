"""What a tool's recent failures mean for its next call."""
