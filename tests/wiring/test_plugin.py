"""The cases under mypy. Most of a cold run goes on the frameworks' own code, so all cases share one."""

import re

import pytest

from tests.wiring import cases
from tests.wiring.checkers import ROOT, mypy, mypy_output

pytestmark = pytest.mark.timeout(900)


def expected():
    for case in cases.MISTAKES:
        yield from ((case.name, line, message) for line, message in case.marks("both", "mypy"))
        yield from ((case.name, 0, code) for _, codes in case.marks("types") for code in codes.split(", "))


def pinned(errors):
    """Our own errors are pinned whole. mypy's words and lines vary by release, so only their codes are."""
    renamed = {"misc": "untyped-decorator"}
    return sorted(
        (module, line, message) if code == "degrade-wiring" else (module, 0, renamed.get(code, code))
        for module, line, message, code in errors
    )


def test_each_mistake_is_reported_and_nothing_else_with_a_cold_and_a_warm_cache(tmp_path):
    every = cases.MISTAKES + cases.VALID
    cases.write(tmp_path, every)
    assert pinned(mypy(tmp_path, ".")) == sorted(expected())

    for case in every:  # checked again, against a `shop` and a `degrade` that now come from the cache
        (tmp_path / f"{case.name}.py").write_text(case.source + "# edited\n")
    assert pinned(mypy(tmp_path, ".")) == sorted(expected())


def test_a_stored_policy_follows_an_edit_in_its_own_module(tmp_path):
    (tmp_path / "tools.py").write_text("from policies import ONCE\n@ONCE\ndef ship(order_id: str) -> None: ...\n")
    for key, errors in (("order_id", 0), ("order", 1)):
        (tmp_path / "policies.py").write_text(f"from degrade import idempotent\nONCE = idempotent(key={key!r})\n")
        assert [each.code for each in mypy(tmp_path, ".")] == ["degrade-wiring"] * errors

    (tmp_path / "tools.py").write_text(
        "from policies import ONCE\n@ONCE  # type: ignore[degrade-wiring]\ndef ship(order_id: str) -> None: ...\n"
    )
    assert mypy(tmp_path, ".") == []


def test_nonsense_never_trips_the_plugin(tmp_path):
    values = "missing None 0 -1.5 ... b'' [] {} (1,) ('a',x) *x **x f'{x}' int Box Box() print union anything"
    values += " overloaded unit turn lambda:0 lambda*a,**k:a lambda/:0 lambda_x,/,*,y=1:y lambda:(yield) (z:=1)"
    calls = "degrades_to({}) degrades_to(unit,map_args={}) idempotent({}) idempotent('x',undo={}) defaults_to({})"
    calls += " idempotent('x.y',ignore={}) turn(template={}) retryable(on={}) times_out({}) escalates(to={}) {}"
    bodies = [
        "def f(x: T, /, *a: Box, **k: 'Nowhere') -> T: ...",
        "async def f(self, x): yield",
        "def f(x: tuple[int, *tuple[str, ...]] | None) -> NoReturn: yield",
        "class f: ...",
    ]
    source = [
        "from shop import *\nfrom nowhere import anything\nfrom os.path import join as overloaded",
        "class Box(anything): __call__ = 3\ndef unit() -> None: ...\nx: Any\nunion: int | Callable[[], int]",
    ]
    for at, decorator in enumerate(call.format(v.replace("_", " ")) for call in calls.split() for v in values.split()):
        try:
            compile(decorator, "", "eval")
        except SyntaxError:
            continue
        source += [f"@{decorator}\n{body.replace(' f', f' f{at}_{n}')}" for n, body in enumerate(bodies)]
    cases.write(tmp_path, [cases.Case("nonsense", "\n".join(source))])

    assert sum(each.code == "degrade-wiring" for each in mypy(tmp_path, ".")) > 100


def test_the_docs_show_what_mypy_prints_for_the_example(tmp_path):
    example = (ROOT / "examples" / "wiring_mistakes.py").read_text()
    (tmp_path / "wiring_mistakes.py").write_text(example)
    printed = mypy_output(tmp_path, "--no-error-summary", "wiring_mistakes.py").splitlines()
    page = (ROOT / "docs" / "wiring.md").read_text()

    shown = re.findall(r"```py\n(.*?)```\n\n```console\n(.*?)\n```", page, flags=re.DOTALL)
    assert [output for _, output in shown] == printed
    for code, output in shown:
        assert example.splitlines()[int(output.split(":")[1]) - 1].strip() in code
        assert all(line.strip() in example for line in code.splitlines())
