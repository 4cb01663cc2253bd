"""A scripted model and a shop's services on 127.0.0.1, for examples and tests. Standard library only."""

from .gateway import Gateway
from .model import ModelServer, script
from .replies import Drop, Fault, Hang, ModelRequest, Reply, StreamError, ToolCall, ToolUse
from .services import Carrier, Refunds, Service, Services, Sms, Tickets, Tracking

__all__ = [
    "Carrier",
    "Drop",
    "Fault",
    "Gateway",
    "Hang",
    "ModelRequest",
    "ModelServer",
    "Refunds",
    "Reply",
    "Service",
    "Services",
    "Sms",
    "StreamError",
    "Tickets",
    "ToolCall",
    "ToolUse",
    "Tracking",
    "script",
]
