"""Putting policies on functions, and the rules on what may go where."""
