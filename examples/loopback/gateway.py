"""The shop's services behind one address."""

from __future__ import annotations

from .server import Exchange, Server
from .services import Service, Services


class Gateway(Server):
    """Hands each request to the service that its path names. The services need not be running themselves."""

    def __init__(self, services: Services) -> None:
        super().__init__()
        self.services = services
        """Can be replaced at any time."""

    def service_for(self, path: str) -> Service | None:
        shop = self.services
        each = shop.tracking, shop.carrier, shop.tickets, shop.refunds, shop.sms
        return next((service for service in each if path.split("/")[1:2] == [service.collection]), None)

    def handle(self, exchange: Exchange) -> None:
        if (service := self.service_for(exchange.path)) is None:
            return exchange.reply(404, {"error": {"message": "Not found."}})
        service.handle(exchange)
