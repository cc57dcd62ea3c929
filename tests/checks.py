"""The checks that the source can report, and the quick tests that plant their faults."""

import ast
import functools
import importlib

from tests.helpers import ROOT

# Functions that make a check with their first argument as its name.
_MAKERS = ("Check", "Check.at_most", "Check.at_least", "Check.that", "_none_of")


@functools.cache
def _calls(text, within=None):
    """Those of a module, or of the functions named in `within`. A maker's own body names no check."""
    parts = [(getattr(part, "name", None), part) for part in ast.parse(text).body]
    parts = [part for name, part in parts if name not in _MAKERS and (within is None or name in within)]
    return [(ast.unparse(node.func), node) for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]


def checks_in(path, within=None):
    """A name such as f"gate_{name}" counts as gate_*."""
    names = set()
    for call in (call for function, call in _calls(path.read_text(), within) if function in _MAKERS):
        match [*call.args, *(each.value for each in call.keywords if each.arg == "name")]:
            case [ast.Constant(value=name), *_]:
                names.add(name)
            case [ast.JoinedStr(values=parts), *_]:
                names.add("".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts))
            case [_, ast.Constant(value="skipped"), *_] | []:
                pass  # it cannot fail here, or it is read back from a file
            case _:
                raise AssertionError(f"{path}, line {call.lineno}: write the check's name out, so that it is listed")
    return names


def checks_of(job):
    """Its own, and those of the shared functions that it calls."""
    files = list((ROOT / "jobs" / job).rglob("*.py"))
    called = frozenset(function.rpartition(".")[2] for path in files for function, _ in _calls(path.read_text()))
    called |= {"check_accuracy"} if "HeldOutAccuracy" in called else set()
    shared = [checks_in(path, called) for path in (ROOT / "shared").rglob("*.py") if "Check" in path.read_text()]
    return set().union(*map(checks_in, files), *shared)


def planted_for(job):
    """The checks that quick tests in the job's folder are marked with."""
    names = set()
    for path in (ROOT / "tests/jobs" / job).rglob("test_*.py"):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for marks in (getattr(test, "pytestmark", []) for name, test in vars(module).items() if name[:5] == "test_"):
            cases = [
                getattr(case, "marks", ()) for mark in marks if mark.name == "parametrize" for case in mark.args[1]
            ]
            for case in ([*marks, *own] for own in cases or [()]):
                if not {mark.name for mark in case} & {"integration", "release", "skip", "skipif", "xfail"}:
                    names |= {mark.args[0] for mark in case if mark.name == "plants"}
    return names
