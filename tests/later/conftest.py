from tests.support.ledgers import command, ledger, programs
from tests.support.servers import location, postgres

__all__ = ["command", "ledger", "location", "postgres", "programs"]
