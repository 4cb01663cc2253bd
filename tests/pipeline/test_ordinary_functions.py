import copy
import functools
import gc
import inspect
import os
import pickle
import subprocess
import sys
import tracemalloc
import typing
import weakref

import pytest

import degrade
from degrade import WiringError, cached_fallback, compose, explain, guarded, idempotent, retryable, weave
from degrade.core import errors
from tests.support.modes import Call, Faults


@retryable
@guarded
def lookup(order_id: str, /, *, limit: int = 5) -> list[str]:
    """Find it."""
    return [order_id] * limit


def scale(factor, x):
    return factor * x


class Doubler:
    label = "double"

    def __call__(self, x):
        return 2 * x


def foreign(mode, log, wraps=True):
    def decorate(fn):
        def sync(*args, **kwargs):
            log.append("foreign")
            return fn(*args, **kwargs)

        async def asynchronous(*args, **kwargs):
            log.append("foreign")
            return await fn(*args, **kwargs)

        wrapper = asynchronous if mode.is_async else sync
        return functools.wraps(fn)(wrapper) if wraps else wrapper

    return decorate


def test_the_signature_hints_and_docstring_are_kept():
    assert str(inspect.signature(lookup)) == "(order_id: str, /, *, limit: int = 5) -> list[str]"
    assert typing.get_type_hints(lookup) == {"order_id": str, "limit": int, "return": list[str]}
    assert (lookup.__name__, lookup.__doc__, inspect.isfunction(lookup)) == ("lookup", "Find it.", True)
    assert pickle.loads(pickle.dumps(lookup)) is copy.copy(lookup) is copy.deepcopy(lookup) is lookup


def test_for_model_keeps_all_but_the_return_type():
    offered = degrade.for_model(lookup)
    assert str(inspect.signature(offered)) == "(order_id: str, /, *, limit: int = 5) -> str"
    assert (offered.__name__, offered.__doc__, offered("a", limit=1)) == ("lookup", "Find it.", '["a"]')


def test_the_kind_is_kept(mode):
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    for body in (mode.fn(lambda: 1), mode.gen(lambda: (yield))):
        assert [test(retryable(body)) for test in tests] == [test(body) for test in tests]


def test_decorating_changes_nothing_about_the_function_given(mode, box):
    faults = Faults(then=ConnectionError())
    base = retryable(mode.fn(lambda: faults()))
    before = dict(vars(base))
    assert mode.call(degrade.defaults_to(0)(base)) == 0
    assert vars(base) == before and not mode.outcome(base).ok


def test_every_kind_of_method_works_in_either_order(mode, any_path):
    faults = Faults(*[ConnectionError(), None] * 8)

    def body(*args):
        faults()
        return args

    class Shop:
        inside = classmethod(retryable(mode.fn(body)))
        outside = retryable(classmethod(mode.fn(body)))
        static_inside = staticmethod(retryable(mode.fn(body)))
        static_outside = retryable(staticmethod(mode.fn(body)))

    for owner in (Shop, Shop()):
        assert mode.call(owner.inside, 1) == mode.outcome(owner.outside, 1).value == (Shop, 1)
        assert mode.call(owner.static_inside, 1) == mode.call(owner.static_outside, 1) == (1,)


@pytest.mark.parametrize("target", [functools.partial(scale, 2), Doubler(), Doubler().__call__])
def test_partials_callable_objects_and_bound_methods_work_and_pickle(box, target):
    tool = retryable(guarded(cached_fallback(target)))
    for each in (tool, copy.deepcopy(tool), pickle.loads(pickle.dumps(tool))):
        assert each(4) == degrade.outcome(each, x=4).value == 8
        assert str(inspect.signature(each)) == "(x)" and len(explain(each).steps) == 3
    assert getattr(tool, "label", None) == getattr(target, "label", None)


def test_an_async_callable_object_is_awaited_inside_the_pipeline(mode, box):
    faults = Faults(ConnectionError())

    class Client:
        __call__ = mode.fn(lambda self: faults())

    assert mode.outcome(retryable(Client())).attempts == 2


@pytest.mark.parametrize("wraps", [True, False])
def test_somebody_elses_decorator_is_never_skipped(mode, box, wraps):
    log, faults = [], Faults(None, then=ConnectionError())
    tool = degrade.defaults_to(0)(foreign(mode, log, wraps)(cached_fallback(mode.fn(lambda: faults() or 1))))
    mode.call(tool)
    outcome = mode.outcome(foreign(mode, log, wraps)(tool))
    assert (outcome.source, outcome.value, outcome.age, len(log)) == ("cache", 1, 0, 3)


@pytest.mark.parametrize("wraps", [True, False])
def test_the_outer_part_of_a_split_stack_knows_a_write(mode, box, wraps):
    faults = Faults(then=TimeoutError())
    inner = foreign(mode, [], wraps)(idempotent(key="x")(mode.fn(lambda x: faults())))
    with pytest.raises(WiringError):
        cached_fallback(inner)
    with pytest.raises(degrade.OutcomeUnknown):
        mode.call(retryable(on=lambda failure: True)(inner), 1)
    assert faults.hits == 1


def test_compose_is_reusable_and_explain_ignores_the_order():
    layers = [retryable, guarded, cached_fallback(max_age=900), degrade.times_out(2), degrade.escalates]
    plan = explain(compose(*layers)(scale))
    assert plan == explain(compose(*reversed(layers))(scale))
    assert str(plan).splitlines() == [
        "scale (read)",
        "  1. up to 3 attempts, behind the circuit scale, 2 s each",
        "  2. cache, up to 900 s old, per owner",
        "  3. escalate",
        "  4. raise",
        "  worst case: 96 s",
    ]


@pytest.mark.parametrize("where", ["instance", "class", "subclass"])
def test_weave_decorates_code_in_place_and_can_be_undone(mode, box, where):
    faults = Faults(then=ConnectionError())

    class Base:
        fetch = mode.fn(lambda self: faults())

    class Api(Base):
        pass

    client = Doubler()
    client.api = Api()
    owner, name = {"instance": (client, "api.fetch"), "class": (Base, "fetch"), "subclass": (Api, "fetch")}[where]
    with weave(owner, name, retryable, degrade.defaults_to("default")):
        assert (mode.call(client.api.fetch), faults.hits) == ("default", 3)
    assert mode.outcome(client.api.fetch).attempts == 1
    assert "fetch" not in vars(Api) and "fetch" not in vars(client.api)
    with pytest.raises(WiringError, match="cannot find"):
        weave(owner, "missing", retryable)


def test_every_error_of_ours_pickles():
    arguments = {"RateLimitError": (2,)} | dict.fromkeys(("Escalated", "Deferred", "OutcomeUnknown"), ("text", "id"))
    classes = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    assert len(classes) > 15
    for cls in classes:
        error = cls(*arguments.get(cls.__name__, ("text",)))
        back = pickle.loads(pickle.dumps(error))
        assert isinstance(back, degrade.DegradeError) and isinstance(back.should_retry, bool)
        assert (type(back), str(back), vars(back), back.retry_after) == (
            cls,
            str(error),
            vars(error),
            error.retry_after,
        )


def test_short_lived_tools_leak_nothing(box):
    def churn(count):
        for n in range(count):
            tool = retryable(lambda x, n=n: n)
            if n % 20 == 0:
                tool = guarded(cached_fallback(tool))
            tool(1)
            box.events.clear()
        return weakref.ref(tool)

    churn(2000)
    gc.collect()
    before = len(gc.get_objects())
    last = churn(100_000)
    gc.collect()
    gc.collect()  # a world lets go of a tool's state only when the tool has been collected
    assert last() is None and len(gc.get_objects()) - before < 200


def test_a_long_lived_call_does_not_hoard_its_inner_calls(mode, box):
    inner = degrade.defaults_to(0)(retryable(max_attempts=2, first_wait=0)(mode.fn(lambda: Faults(TimeoutError())())))

    @retryable
    @mode.fn
    def main_loop():
        sizes = []
        for _ in range(2):
            for _ in range(400):
                yield Call(inner)
            box.events.clear(), box.clock.slept.clear(), gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]

    degrade.core.world.log.disabled = True
    tracemalloc.start()
    try:
        assert mode.call(main_loop) < 50_000
    finally:
        tracemalloc.stop()
        degrade.core.world.log.disabled = False


def test_a_program_that_only_reads_loads_little_and_opens_no_ledger(tmp_path):
    code = """
import sys, threading, degrade
tool = degrade.retryable(lambda: 1)
tool()
heavy = {"asyncio", "sqlite3", "msgspec", "pybreaker", "wrapt", "cachetools", "pydantic", "rich"} & set(sys.modules)
degrade.turn(lambda inp: tool())(degrade.TurnInput("hi", session_id="s"))
print(heavy, threading.active_count())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (run.stdout, os.listdir(tmp_path)) == ("set() 1\n", []), run.stderr
