"""The errors that real clients raise against a loopback server."""

import asyncio
import contextlib
import json
import socket
import sys
import threading
import time
import urllib.request
from email.utils import formatdate

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3

from degrade.core.classify import REFUSED, classify, is_evidence, matches, reason
from degrade.core.errors import RateLimitError, Rejected
from degrade.core.failure import Kind, Trait
from examples.loopback import Drop, Fault, Hang, ModelServer, StreamError, script

ASK = {"model": "small", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
PATH = "/v1/chat/completions"


def with_sdk(sdk, is_async):
    def build(url, timeout, retries):
        name = ("Async" if is_async else "") + ("OpenAI" if sdk is openai else "Anthropic")
        http = (httpx2.AsyncClient if is_async else httpx2.Client)(verify=False, follow_redirects=True)
        base_url = f"{url}/v1" if sdk is openai else url
        client = getattr(sdk, name)(
            base_url=base_url, api_key="none", timeout=timeout, max_retries=retries, http_client=http
        )
        return client, (client.chat.completions if sdk is openai else client.messages).create

    def send(url, timeout=30, stream=False, retries=0):
        client, create = build(url, timeout, retries)
        with client:
            list(create(**ASK, stream=stream))

    async def asend(url, timeout=30, stream=False, retries=0):
        client, create = build(url, timeout, retries)
        async with client:
            async for _ in await create(**ASK, stream=stream):
                pass

    return asend if is_async else send


def with_httpx(package, is_async):
    def send(url, timeout=30, stream=False):
        with package.Client(timeout=timeout, verify=False, follow_redirects=True) as client:
            client.post(url + PATH, json={**ASK, "stream": stream}).raise_for_status()

    async def asend(url, timeout=30, stream=False):
        async with package.AsyncClient(timeout=timeout, verify=False, follow_redirects=True) as client:
            (await client.post(url + PATH, json={**ASK, "stream": stream})).raise_for_status()

    return asend if is_async else send


def with_requests(url, timeout=30, stream=False, retries=0):
    with requests.Session() as session:
        if retries:
            retry = urllib3.Retry(retries, allowed_methods=None, status_forcelist=[503])
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(url + PATH, json={**ASK, "stream": stream}, timeout=timeout).raise_for_status()


async def with_aiohttp(url, timeout=30, stream=False):
    limit = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
    async with (
        aiohttp.ClientSession(timeout=limit, raise_for_status=True) as session,
        session.post(url + PATH, json={**ASK, "stream": stream}) as response,
    ):
        await response.read()


def with_urllib(url, timeout=30, stream=False):
    body = json.dumps({**ASK, "stream": stream}).encode()
    with urllib.request.urlopen(url + PATH, body, timeout) as response:
        response.read()


def sync_and_async(build, *packages):
    return {
        f"{package.__name__}-{'async' if is_async else 'sync'}": build(package, is_async)
        for package in packages
        for is_async in (False, True)
    }


SDKS = sync_and_async(with_sdk, openai, anthropic)
HTTPX = sync_and_async(with_httpx, httpx, httpx2)
CLIENTS = {**SDKS, **HTTPX, "requests": with_requests, "aiohttp": with_aiohttp, "urllib": with_urllib}
every_client = pytest.mark.parametrize("client", CLIENTS)
every_sdk = pytest.mark.parametrize("client", SDKS)


def failure_of(client, url, **options):
    with pytest.raises(Exception) as caught:
        if (pending := CLIENTS[client](url, **options)) is not None:
            asyncio.run(pending)
    return classify(caught.value)


def provoke(client, *answers, **options):
    with ModelServer(script(*answers)) as model:
        failure = failure_of(client, model.url, **options)
    assert model.requests
    return failure


@pytest.fixture
def closed_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


@every_client
def test_status_decides_kind_and_refusal(client):
    for statuses, kind, refused in [
        ((408, 500, 502, 503, 504, 529), Kind.TRANSIENT, False),
        ((429,), Kind.TRANSIENT, True),
        ((402,), Kind.UNAVAILABLE, True),
        ((401,), Kind.BROKEN, True),
        ((501,), Kind.BROKEN, False),
        ((400, 403, 404, 422), Kind.REJECTED, True),
        ((409,), Kind.REJECTED, False),
    ]:
        for status in statuses:
            failure = provoke(client, Fault(status, message="token sk-secret"))
            assert (status, failure.kind, failure.trait, REFUSED(failure)) == (status, kind, None, refused)
            assert failure.maybe_applied and failure.retry_after is None
            assert reason(failure) == f"{type(failure.error).__name__} (HTTP {status})"
            assert not matches((TimeoutError, ConnectionError), failure)


@every_client
def test_hints_are_read_in_each_form(client):
    for headers, seconds in [
        ({"Retry-After": "2"}, 2),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "2", "retry-after-ms": "1250"}, 1.25),
        ({"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        ({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}, pytest.approx(3600, abs=60)),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"Retry-After": garbage}, None) for garbage in ("nan", "inf", "-1", "soon")),
    ]:
        assert provoke(client, Fault(429, headers=headers)).retry_after == seconds


@pytest.mark.parametrize("client", [*SDKS, *HTTPX, "requests"])
def test_quota_and_overflow_are_told_from_their_statuses(client):
    code = "enforced_spend_limit_reached" if client.startswith("anthropic") else "insufficient_quota"
    assert provoke(client, Fault(429, code)).kind is Kind.UNAVAILABLE
    assert provoke(client, Fault(400, message="Your credit balance is too low.")).kind is Kind.UNAVAILABLE
    for fault in (Fault(400, "context_length_exceeded"), Fault(400, message="prompt is too long: 9 > 8")):
        failure = provoke(client, fault)
        assert (failure.kind, failure.trait) == (Kind.REJECTED, Trait.OVERFLOW)


@every_sdk
def test_the_servers_advice_is_followed_but_not_past_a_denial(client):
    assert provoke(client, Fault(500, headers={"x-should-retry": "false"})).trait is Trait.FINAL
    assert provoke(client, Fault(409, headers={"x-should-retry": "true"})).kind is Kind.TRANSIENT
    assert provoke(client, Fault(403, headers={"x-should-retry": "true"})).kind is Kind.REJECTED


@every_client
def test_a_failed_connect_is_transient_and_refused(client, closed_url):
    failure = failure_of(client, closed_url)
    assert failure.kind is Kind.TRANSIENT and failure.maybe_applied
    assert REFUSED(failure)
    assert matches(ConnectionError, failure) and not matches(TimeoutError, failure)


@every_client
@pytest.mark.skipif(sys.platform != "linux", reason="needs a full backlog to leave a connect unanswered")
def test_a_connect_timeout_is_refused_unless_it_looks_like_a_stalled_send(client):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        failure = failure_of(client, f"http://127.0.0.1:{full.getsockname()[1]}", timeout=0.05)
    assert failure.kind is Kind.TRANSIENT and matches(TimeoutError, failure)
    assert REFUSED(failure) is (client != "urllib")


@every_client
@pytest.mark.parametrize("after", ["", "It is"], ids=["at once", "mid-body"])
def test_a_read_timeout_is_transient_and_unknown(client, after):
    with ModelServer(script(Hang(after))) as model:
        failure = failure_of(client, model.url, timeout=0.15, stream=True)
    assert failure.kind is Kind.TRANSIENT and matches(TimeoutError, failure)
    assert not REFUSED(failure) or not model.requests  # a busy machine can time out on the connect


@every_client
@pytest.mark.parametrize("after", ["", "It is"], ids=["at once", "mid-body"])
def test_a_dropped_connection_is_transient_and_unknown(client, after):
    failure = provoke(client, Drop(after), stream=True)
    assert failure.kind is Kind.TRANSIENT and not REFUSED(failure)
    assert matches(ConnectionError, failure) and not matches(TimeoutError, failure)


@every_sdk
@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (None, Kind.TRANSIENT),
        ("rate_limit_error", Kind.TRANSIENT),
        ("insufficient_quota", Kind.UNAVAILABLE),
        ("invalid_request_error", Kind.REJECTED),
    ],
)
def test_an_error_event_in_a_stream_is_judged_by_its_type(client, code, kind):
    failure = provoke(client, StreamError("It is", code), stream=True)
    assert failure.kind is kind and not REFUSED(failure)


@every_client
def test_a_refusal_after_a_redirect_proves_nothing(client, closed_url):
    unreachable = provoke(client, Fault(303, headers={"Location": closed_url}))
    assert matches(ConnectionError, unreachable) and not REFUSED(unreachable)
    missing = provoke(client, Fault(303, headers={"Location": "/receipt"}))
    assert missing.kind is Kind.REJECTED and not REFUSED(missing)


@pytest.mark.parametrize("client", [*SDKS, "requests"])
def test_a_refusal_after_the_clients_own_retry_proves_nothing(client):
    failure = provoke(client, Fault(503, headers={"retry-after-ms": 1}), Fault(422), retries=1)
    assert failure.kind is Kind.REJECTED and not REFUSED(failure)


@pytest.mark.parametrize("client", [*SDKS, "requests"])
def test_a_failed_connect_after_the_clients_own_retry_proves_nothing(client):
    with server_that_dies_on_its_first_request() as url:
        failure = failure_of(client, url, retries=1)
    assert matches(ConnectionRefusedError, failure) and not REFUSED(failure)


@contextlib.contextmanager
def server_that_dies_on_its_first_request():
    def serve():
        with listener:
            connection, _ = listener.accept()
        with connection:
            connection.recv(65536)

    listener = socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread.join()


@every_client
def test_a_refusal_while_handling_a_lost_response_proves_nothing(client, closed_url):
    lost = provoke(client, Drop()).error
    for failure in (provoke(client, Fault(422)), failure_of(client, closed_url)):
        first = failure.error
        while first.__context__ is not None:
            first = first.__context__
        assert REFUSED(failure)
        first.__context__ = lost
        assert not REFUSED(failure)


@every_client
def test_a_signal_is_evidence_unless_it_rewords_an_unknown_outcome(client):
    for answer, signal, expected in [
        (Fault(429), RateLimitError(1), True),
        (Fault(404), Rejected("No such order."), True),
        (Fault(503), RateLimitError(1), False),
        (Drop(), Rejected("Try later."), False),
    ]:
        signal.__context__ = provoke(client, answer).error
        assert is_evidence(classify(signal), None) is expected
        assert is_evidence(classify(signal), signal.__context__)


@pytest.mark.parametrize("client", ["requests", "urllib"])
def test_a_request_made_while_handling_ctrl_c_keeps_its_own_kind(client, closed_url):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert provoke(client, Fault(404)).kind is Kind.REJECTED
        assert failure_of(client, closed_url).kind is Kind.TRANSIENT


@pytest.mark.parametrize(
    ("answer", "kind", "trait", "retry_after"),
    [
        (Fault(429, headers={"Retry-After": 4}), Kind.TRANSIENT, None, 4),
        (Fault(429, "insufficient_quota"), Kind.UNAVAILABLE, None, None),
        (Fault(400, "context_length_exceeded"), Kind.REJECTED, Trait.OVERFLOW, None),
        (Fault(401), Kind.BROKEN, None, None),
        (Drop(), Kind.TRANSIENT, None, None),
    ],
)
@pytest.mark.parametrize("framework", ["pydantic-ai", "langchain"])
def test_frameworks_wrappers_keep_the_meaning(framework, answer, kind, trait, retry_after, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def ask(**options):
        if framework == "langchain":
            return ChatOpenAI(model="small", **options).invoke("Hi")
        async with openai.AsyncOpenAI(**options) as client:
            await Agent(OpenAIChatModel("small", provider=OpenAIProvider(openai_client=client))).run("Hi")

    with ModelServer(script(answer)) as model, pytest.raises(Exception) as caught:
        asyncio.run(ask(base_url=model.openai_url, api_key="none", max_retries=0))
    failure = classify(caught.value)
    assert (failure.kind, failure.trait, failure.retry_after) == (kind, trait, retry_after)
