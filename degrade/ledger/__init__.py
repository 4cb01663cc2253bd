"""The durable record of writes, turns, deferred jobs and incidents."""
