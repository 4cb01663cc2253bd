"""A model server whose answers come from a Python function."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from urllib.parse import urlsplit

from .formats import Anthropic, OpenAI, parse
from .replies import Answer, Drop, Fault, Hang, ModelRequest, Reply, StreamError, ToolCall
from .server import Exchange, Server

Script = Callable[[ModelRequest], Answer]

_APIS: dict[str, OpenAI | Anthropic] = {"/v1/chat/completions": OpenAI(), "/v1/messages": Anthropic()}


def script(*answers: Answer) -> Script:
    """Give these answers in order, whatever is asked, and then the last one for ever."""
    if not answers:
        raise ValueError("A script needs at least one answer.")
    turns = itertools.count()
    return lambda request: answers[min(next(turns), len(answers) - 1)]


class ModelServer(Server):
    """Speaks OpenAI Chat Completions at `openai_url` and Anthropic Messages at `url`, plain and streaming.

        def clerk(request):
            if not request.called("track_order"):
                return ToolCall("track_order", {"order_id": "42"})
            return f"Here it is: {request.result('track_order')}"

        with ModelServer(clerk) as model:
            client = openai.OpenAI(base_url=model.openai_url, api_key="none")

    The script runs on the connection's thread, and can be replaced at any time.
    """

    def __init__(self, script: Script) -> None:
        super().__init__()
        self.script = script
        self.requests: list[ModelRequest] = []

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    def handle(self, exchange: Exchange) -> None:
        api = _APIS.get(urlsplit(exchange.path).path)
        if api is None:
            return exchange.reply(404, {"error": {"message": f"This server has only {' and '.join(_APIS)}."}})
        try:
            request = parse(api.name, exchange.body, {k.lower(): v for k, v in exchange.headers.items()})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return exchange.reply(400, api.error(Fault(400, message=f"Malformed request: {error!r}")))
        self.requests.append(request)

        answer = _normalise(self.script(request))
        if isinstance(answer, StreamError) and not request.stream:
            answer = Fault(500, answer.code)
        if isinstance(answer, Fault):
            return exchange.reply(answer.status, api.error(answer), answer.headers)
        if isinstance(answer, Reply) and not request.stream:
            return exchange.reply(200, api.whole(request, answer))

        if request.stream and (isinstance(answer, Reply | StreamError) or answer.after):
            exchange.start_stream()
            reply = answer if isinstance(answer, Reply) else Reply(answer.after)
            for event in api.events(request, reply, finish=reply is answer):
                exchange.send_chunk(event)
        if isinstance(answer, Hang):
            return exchange.hang()
        if isinstance(answer, Drop):
            return exchange.drop()
        if isinstance(answer, StreamError):
            exchange.send_chunk(api.stream_error(answer.code))
        exchange.send_chunk("")


def _normalise(answer: Answer) -> Reply | Fault | Hang | Drop | StreamError:
    if isinstance(answer, str):
        return Reply(answer)
    if isinstance(answer, ToolCall):
        return Reply(calls=[answer])
    if isinstance(answer, list | tuple):
        return Reply(calls=answer)
    if isinstance(answer, Reply | Fault | Hang | Drop | StreamError):
        return answer
    raise TypeError(f"The script returned {answer!r}. Return text, tool calls, a Reply or a fault.")
