"""Work that outlives its call: deferred jobs and incidents."""
