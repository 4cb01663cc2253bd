"""One agent turn: the ladder, rollback, notes and results."""
