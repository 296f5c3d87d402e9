"""A program written against a release keeps working, after the upgrade steps of CHANGELOG.md."""

import importlib

import gymnasium
import pytest

import manual
from release import pinning
from release.pinning import FIXTURES, fixture
from support import ROOT

MOVED = {
    "relay_gym.compilers.pool": "relay_gym.compilers.runtime.pool",
    "relay_gym.compilers.ray_pool": "relay_gym.compilers.runtime.ray_pool",
    "relay_gym.compilers.relax_backend": "relay_gym.compilers.backends.relax",
    "relay_gym.compilers.tasks": "relay_gym.compilers.runtime.tasks",
    "relay_gym.graph.errors": "relay_gym.core.errors",
}
WITHDRAWN = (
    "strict_nan default was False, and is True",
    "strict_nan was False, and is True",
    "--strict-nan default was False, and is True",
    "--steps default was 1000",
    "Settings members of parameters env default was 'build'",
    "the order in relay_gym.agents.tiles.tuning:tune",
)
"""Part of what `breaks` reports of each deliberate break. CHANGELOG.md has its upgrade step."""

each_release = pytest.mark.parametrize("release", pinning.RELEASES)


def upgraded(text):
    for old, new in MOVED.items():
        text = text.replace(old, new)
    return text


def unplanned(problems):
    return [each for each in problems if not any(part in each for part in WITHDRAWN)]


def look_up(path):
    module, name = upgraded(path).split(":")
    return getattr(importlib.import_module(module), name)


def breaks(then, now, place):
    """What is lost or changed. Anything may be added but a parameter that must be given."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        yield from [f"{place} was {then!r}, and is {now!r}"] * (then != now)
        return
    for key, value in then.items():
        if key not in now:
            yield f"{place} has lost {key}"
        elif key == "positional":
            yield from breaks(value, now[key][: len(value)], f"the order in {place}")
        else:
            yield from breaks(value, now[key], f"{place} {key}")
    for name, record in now.get("parameters", {}).items() if "positional" in then else ():
        if name not in then["parameters"] and "default" not in record:
            yield f"{place} now needs {name}"


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a=0, b=1, new=3, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, True),
        (lambda a, new=3, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, /, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=3: 0, True),
        (lambda a, b=1: 0, True),
    ],
)
def test_what_counts_as_a_break(now, broken):
    then = pinning.parameters(lambda a, b=1, *, c=2: 0)
    assert any(breaks(then, pinning.parameters(now), "f")) == broken


@each_release
def test_every_public_name_keeps_its_parameters_and_members(release):
    found = {
        problem
        for path, then in fixture(f"{release}/names").items()
        for problem in breaks(then, pinning.described(look_up(path)), path)
    }
    assert not unplanned(found), "\n".join(unplanned(found))


@pytest.mark.parametrize(
    ("name", "then"), (fixture("attributes") | fixture("v1/attributes")).items()
)
def test_an_environment_keeps_its_attributes_and_named_observations(name, then):
    env = gymnasium.make(name)
    assert set(then["attributes"]) - set(dir(env)) == set()
    assert set(then["views"]) - set(env.views) == set()


@each_release
def test_every_command_keeps_its_flags(release):
    assert unplanned(breaks(fixture(f"{release}/commands"), pinning.commands(), "")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("**/manual/*.py"))
)
def test_the_examples_of_the_manual_still_run(path, tmp_path):
    program = upgraded((FIXTURES / path).read_text())
    if any(manual.examples(page).startswith(program) for page in manual.pages(ROOT)):
        pytest.skip("today's manual has the same examples, and test_docs.py runs them")
    manual.run_examples(program, tmp_path)
