"""One call, from its first attempt to its last fallback."""
