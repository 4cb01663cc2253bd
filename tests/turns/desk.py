"""A support desk with a write that can be undone and one that cannot."""

import degrade
from tests.support.modes import Faults


class Desk:
    def __init__(self, mode, **options):
        self.mode, self.log, self.open = mode, [], {}
        self.lost, self.undo_faults, self.sms_faults = Faults(), Faults(), Faults()

        def close(ticket, order):
            self.undo_faults()
            self.log.append(f"closed {order}")
            assert self.open.pop(ticket) == degrade.request_id()

        def create_ticket(order: str, reason: str = "") -> str:
            self.log.append(f"opened {order}")
            self.open[ticket := f"T{len(self.log)}"] = degrade.request_id()
            self.lost()
            return ticket

        def send_sms(text: str, phone: str = "1") -> None:
            self.log.append(f"sms {text}")
            self.sms_faults()

        options = {"key": "order", "ignore": "reason", "undo": mode.fn(close), **options}
        self.ticket = degrade.idempotent(**options)(mode.fn(create_ticket))
        self.sms = degrade.irreversible(mode.fn(send_sms))

    def find(self):
        return next((ticket for ticket, request in self.open.items() if request == degrade.request_id()), None)


def effects(result):
    return [f"{effect.tool} {effect.state}" for effect in result.effects]
