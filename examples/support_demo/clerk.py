"""The scripted model. As real ones do, it starts afresh on a retry and words its arguments differently."""

import json
import re

from loopback import ModelRequest, ToolCall


def clerk(request: ModelRequest) -> str | list[ToolCall]:
    waiting = [call for call in _plan(request) if call.name in request.tools and not request.called(call.name)]
    # The text message waits for the other results, so that it can name the ticket.
    return [call for call in waiting if call.name != "send_sms"] or waiting or _reply(request)


def _plan(request: ModelRequest) -> list[ToolCall]:
    asked, again = request.user.lower(), "earlier attempt" in request.system
    order, phone = int(_find(r"order (\d+)", asked) or 0), _find(r"(\+\d+)", asked)
    reason = "The customer reports a missing parcel" if again else "Parcel lost"
    subject = _find(r"(T-\d+)", request.result("create_ticket") or "") or f"order {order}"
    text = f"We have your request about {subject}." if again else f"We are looking into {subject}."
    calls = {
        "where": ToolCall("track_order", {"order_id": order}),
        "ticket": ToolCall("create_ticket", {"order_id": order, "phone": phone, "reason": reason}),
        "refund": ToolCall("refund", {"order_id": order, "amount": float(_find(r"(\d+) euros", asked) or 0)}),
        "text me": ToolCall("send_sms", {"phone": phone, "text": text}),
    }
    return [call for words, call in calls.items() if words in asked]


def _reply(request: ModelRequest) -> str:
    sentences: list[str] = []
    for call in _plan(request):
        noted = _find(rf'Result of {call.name}, .*: (".*")', request.system)
        known = f"{request.result(call.name) or ''}\n{json.loads(noted) if noted else ''}"
        pattern, success, failure = _PHRASES[call.name]
        found = re.search(pattern, known, re.MULTILINE)
        sentences.append(found.expand(success) if found else failure)
    return " ".join(sentences) or "How can I help?"


_PHRASES = {
    "track_order": (r'"status":"(.*?)","location":"(.*?)"', r"Your order is \1 (\2).", "I can't track your order."),
    "create_ticket": (r"(T-\d+)", r"I have opened ticket \1.", "I have no ticket number for you yet."),
    "refund": (r"(R-\d+)", r"Refund \1 is on its way.", "I can't confirm your refund."),
    "send_sms": (r"^Done\.$", "I have sent you a text.", "I can't confirm the text."),
}


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""
