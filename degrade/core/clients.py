"""What the exceptions of clients and frameworks mean, as tables. Nothing here imports one of them.

A class is known by its top-level package and its name, since names such as `ModelTimeoutError` recur.
"""

from __future__ import annotations

import errno
from enum import Enum, auto

import attrs


class Role(Enum):
    """What an exception reports."""

    TIMEOUT = auto()
    CONNECTION = auto()
    SERVER = auto()  # the service broke down, perhaps after acting
    BUSY = auto()  # the service turned the request away for now
    QUOTA = auto()
    OVERFLOW = auto()
    REJECTED = auto()
    WORDED = auto()  # a rejection whose message was written for the model
    BROKEN = auto()
    GAVE_UP = auto()  # a framework stopped obeying the signal that is the cause
    CANCEL = auto()
    STOP = auto()
    PAUSE = auto()
    REPROMPT = auto()
    WRAPPER = auto()  # only the cause tells, whatever the base class is


_HTTPX = {
    Role.TIMEOUT: "TimeoutException",
    Role.CONNECTION: "NetworkError RemoteProtocolError ProxyError",
}
_LLM_SDK = {Role.TIMEOUT: "APITimeoutError", Role.CONNECTION: "APIConnectionError"}

_CLASSES: dict[str, dict[Role, str]] = {
    "builtins": {
        Role.TIMEOUT: "TimeoutError",
        Role.CONNECTION: "ConnectionError",
        Role.REJECTED: "PermissionError",
    },
    "asyncio": {Role.CANCEL: "CancelledError", Role.CONNECTION: "IncompleteReadError"},
    "trio": {Role.CANCEL: "Cancelled", Role.TIMEOUT: "TooSlowError"},
    "socket": {Role.CONNECTION: "gaierror"},
    "ssl": {Role.CONNECTION: "SSLEOFError SSLZeroReturnError"},
    "http": {Role.CONNECTION: "IncompleteRead BadStatusLine"},
    "urllib": {Role.CONNECTION: "ContentTooShortError"},
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "httpcore": _HTTPX,
    "httpcore2": _HTTPX,
    "openai": _LLM_SDK,
    "anthropic": {**_LLM_SDK, Role.BUSY: "RetryableError"},
    "requests": {
        Role.TIMEOUT: "Timeout ConnectTimeout",
        Role.CONNECTION: "ConnectionError ChunkedEncodingError",
        Role.SERVER: "RetryError",
    },
    "urllib3": {
        Role.TIMEOUT: "TimeoutError",
        Role.CONNECTION: "NewConnectionError ProtocolError ProxyError",
        Role.SERVER: "ResponseError",
    },
    "aiohttp": {
        Role.TIMEOUT: "ServerTimeoutError",
        Role.CONNECTION: "ClientConnectionError ClientPayloadError",
    },
    "botocore": {
        Role.TIMEOUT: "ConnectTimeoutError ReadTimeoutError",
        Role.CONNECTION: "ConnectionError ConnectionClosedError ResponseStreamingError IncompleteReadError",
    },
    "psycopg": {Role.TIMEOUT: "ConnectionTimeout", Role.CONNECTION: "OperationalError"},
    "psycopg_pool": {Role.TIMEOUT: "PoolTimeout", Role.BUSY: "TooManyRequests", Role.BROKEN: "PoolClosed"},
    "pydantic_ai": {
        Role.PAUSE: "ApprovalRequired CallDeferred",
        Role.REPROMPT: "ModelRetry ToolRetryError",
        Role.STOP: "SkipModelRequest RetryModelRequest SkipToolValidation SkipToolExecution "
        "RunCancelled UsageLimitExceeded",
        Role.WORDED: "ToolFailed",
        Role.GAVE_UP: "UnexpectedModelBehavior",
        Role.TIMEOUT: "ModelTimeoutError ModelRequestTimeout",
        Role.CONNECTION: "ModelConnectionError",
        Role.SERVER: "ModelUnavailableError ModelServerError",
        Role.BUSY: "ModelRateLimitError ConcurrencyLimitExceeded",
        Role.QUOTA: "ModelQuotaExceededError",
        Role.OVERFLOW: "ModelContextWindowExceededError",
        Role.REJECTED: "ModelRequestRejectedError",
        Role.BROKEN: "ModelAuthenticationError",
    },
    "agents": {
        Role.STOP: "InputGuardrailTripwireTriggered OutputGuardrailTripwireTriggered "
        "ToolInputGuardrailTripwireTriggered ToolOutputGuardrailTripwireTriggered "
        "MaxTurnsExceeded ModelRefusalError MCPToolCancellationError",
        Role.TIMEOUT: "ModelTimeoutError ToolTimeoutError",
    },
    "langgraph": {
        Role.PAUSE: "GraphInterrupt GraphDrained",
        Role.STOP: "GraphBubbleUp GraphRecursionError",
        Role.TIMEOUT: "NodeTimeoutError",
    },
    "langchain": {Role.STOP: "ModelCallLimitExceededError ToolCallLimitExceededError PIIDetectionError"},
    "langchain_core": {
        Role.STOP: "ModelRefusalError",
        Role.TIMEOUT: "ModelTimeoutError",
        Role.CONNECTION: "ModelConnectionError IncompleteStreamError",
        Role.SERVER: "ModelAPIError",
        Role.BUSY: "ModelRateLimitError",
        Role.OVERFLOW: "ContextOverflowError",
        Role.REJECTED: "ModelPermissionDeniedError ModelInvalidRequestError ModelNotFoundError",
        Role.BROKEN: "ModelAuthenticationError",
    },
    "mcp": {
        Role.PAUSE: "UrlElicitationRequiredError",
        Role.WORDED: "ToolError",
        Role.WRAPPER: "UnexpectedToolError",
        Role.TIMEOUT: "RequestTimeoutError",
        Role.CONNECTION: "ConnectionClosedError",
    },
}

_HTTPX_UNSENT = "ConnectError ConnectTimeout PoolTimeout"
# Failures to connect. `URLError` over a `TimeoutError` is missing because a stalled send looks the same.
_UNSENT = {
    "builtins": "ConnectionRefusedError",
    "socket": "gaierror",
    "httpx": _HTTPX_UNSENT,
    "httpx2": _HTTPX_UNSENT,
    "httpcore": _HTTPX_UNSENT,
    "httpcore2": _HTTPX_UNSENT,
    "requests": "ConnectTimeout",
    "urllib3": "ConnectTimeoutError",
    "aiohttp": "ClientConnectorError ConnectionTimeoutError",
    "botocore": "EndpointConnectionError ConnectTimeoutError",
    "psycopg": "ConnectionTimeout",
}

# These pass the underlying error to the constructor and leave it in `__context__`, not `__cause__`.
CONTEXT_LINKERS = frozenset({"requests", "urllib", "urllib3", "botocore", "httpcore", "httpcore2"})

NETWORK_ERRNOS = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH})


def _by_name(table: dict[Role, str]) -> dict[str, Role]:
    return {name: role for role, names in table.items() for name in names.split()}


# Error codes that say more than the status which comes with them.
CODES = _by_name(
    {
        Role.QUOTA: "insufficient_quota billing_hard_limit_reached credit_balance_exhausted billing_error "
        "organization_spend_limit_exceeded project_spend_limit_exceeded organization_usage_limit_exceeded "
        "usage_limit_reached enforced_spend_limit_reached",
        Role.OVERFLOW: "context_length_exceeded",
    }
)

# Error types of the model APIs, for an event in a stream, which has no status of its own.
STREAM_CODES = _by_name(
    {
        Role.SERVER: "server_error api_error overloaded_error server_is_overloaded service_unavailable_error",
        Role.TIMEOUT: "timeout_error",
        Role.BUSY: "rate_limit_error rate_limit_exceeded slow_down",
        Role.BROKEN: "authentication_error invalid_api_key",
        Role.REJECTED: "invalid_request_error permission_error not_found_error request_too_large",
    }
)

# Error codes that have a meaning only within one package.
PACKAGE_CODES = {
    "botocore": _by_name(
        {
            Role.BUSY: "Throttling ThrottlingException ThrottledException RequestThrottled "
            "RequestThrottledException TooManyRequestsException ProvisionedThroughputExceededException "
            "TransactionInProgressException RequestLimitExceeded BandwidthLimitExceeded "
            "LimitExceededException SlowDown PriorRequestNotComplete EC2ThrottledException",
            Role.TIMEOUT: "RequestTimeout RequestTimeoutException",
        }
    ),
    "grpc": _by_name(
        {
            Role.TIMEOUT: "DEADLINE_EXCEEDED",
            Role.CONNECTION: "UNAVAILABLE",
            Role.SERVER: "INTERNAL UNKNOWN",
            Role.BUSY: "RESOURCE_EXHAUSTED ABORTED",
            Role.BROKEN: "UNAUTHENTICATED UNIMPLEMENTED DATA_LOSS",
            Role.REJECTED: "INVALID_ARGUMENT NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED "
            "FAILED_PRECONDITION OUT_OF_RANGE",
        }
    ),
    "sqlite3": _by_name({Role.BUSY: "SQLITE_BUSY SQLITE_LOCKED", Role.REJECTED: "SQLITE_AUTH"}),
    "psycopg": _by_name(
        {
            Role.BUSY: "40001 40P01 55P03 57P03 53300",
            Role.CONNECTION: "57P01 57P02 40003 08000 08001 08003 08004 08006 08007",
            Role.TIMEOUT: "57014",
            Role.REJECTED: "42501",
        }
    ),
}

STATUSES = {
    401: Role.BROKEN,
    402: Role.QUOTA,
    408: Role.TIMEOUT,
    429: Role.BUSY,
    501: Role.BROKEN,
    505: Role.BROKEN,
}

# Some providers tell these 400s from the others by their wording alone.
PHRASES = {
    "prompt is too long": Role.OVERFLOW,
    "input is too long": Role.OVERFLOW,
    "maximum context length": Role.OVERFLOW,
    "exceeds the context window": Role.OVERFLOW,
    "exceeds the maximum number of tokens": Role.OVERFLOW,
    "credit balance is too low": Role.QUOTA,
}

# A connect error describes only the last hop or attempt, and most clients keep no record of the earlier ones
# on it. Their frames in its traceback do: (package, function) -> (local variable, its value on the first go).
# A variable of None means that the function runs only after a redirect.
REPEAT_FRAMES: dict[tuple[str, str], tuple[str | None, object]] = {
    ("requests", "resolve_redirects"): (None, None),
    ("urllib", "http_error_302"): (None, None),
    ("httpx", "_send_handling_redirects"): ("history", []),
    ("httpx2", "_send_handling_redirects"): ("history", []),
    ("aiohttp", "_request"): ("redirects", 0),
    ("urllib3", "increment"): ("self.history", ()),
    ("botocore", "_send_request"): ("attempts", 1),
    ("tenacity", "__call__"): ("retry_state.attempt_number", 1),
}


@attrs.frozen
class Profile:
    """What the tables say about an exception class."""

    role: Role | None
    unsent: bool
    packages: frozenset[str]
    """The top-level packages of the class and its bases."""


_ROLES = {package: _by_name(table) for package, table in _CLASSES.items()}
_MAX_PROFILES = 512
_profiles: dict[type, Profile] = {}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def profile(error: BaseException) -> Profile:
    cls = type(error)
    found = _profiles.get(cls)
    if found is None:
        if len(_profiles) >= _MAX_PROFILES:  # some clients make classes on the fly
            _profiles.clear()
        found = _profiles[cls] = _build_profile(cls)
    return found


def _build_profile(cls: type) -> Profile:
    names = [(package_of(base.__module__), base.__name__) for base in cls.__mro__]
    roles = [role for package, name in names if (role := _ROLES.get(package, {}).get(name))]
    if not issubclass(cls, Exception):
        roles.append(Role.STOP)
    # Control flow wins wherever it stands among the bases: `RunTimedOut` is also a `TimeoutError`.
    roles.sort(key=lambda role: role not in CONTROL_ROLES)
    return Profile(
        role=roles[0] if roles and roles[0] is not Role.WRAPPER else None,
        unsent=any(name in _UNSENT.get(package, "").split() for package, name in names),
        packages=frozenset(package for package, _ in names),
    )


CONTROL_ROLES = (Role.CANCEL, Role.STOP, Role.PAUSE, Role.REPROMPT)
