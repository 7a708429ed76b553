"""The lock agrees with pyproject.toml. If one of these fails, run `make lock`."""

import re
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.lock import LOCK, groups, locked

each_group = pytest.mark.parametrize("group", groups(), ids=lambda group: group.name)


def applying(lines):
    """The requirements that hold for this interpreter, with no extra."""
    parsed = map(Requirement, lines)
    return [it for it in parsed if not it.marker or it.marker.evaluate({"extra": ""})]


def versions(name):
    pins = applying(entry.partition(" \\")[0] for entry in locked(name))
    return {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}


@each_group
def test_each_requirement_is_locked_at_a_version_that_it_allows(group):
    pinned = versions(group.name)
    for requirement in applying(group.requirements):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, requirement


@each_group
def test_a_file_has_only_hashed_pins_and_names_no_index(group):
    text = (LOCK / f"{group.name}.txt").read_text()
    pin = r"[\w.-]+==[\w.!+]+( ; [^\\\n]+)?( \\\n +--hash=sha256:[0-9a-f]{64})+"
    assert re.fullmatch(rf"#.*\n(-r \w+\.txt\n)*({pin}\n)*", text)


def test_the_tests_run_on_exactly_the_packages_of_the_image():
    (runtime,) = (group for group in groups() if group.name == "runtime")
    needed, waiting = {}, applying(runtime.requirements)
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in needed:
            needed[name] = metadata.version(name)
            waiting += applying(metadata.requires(name) or ())

    assert needed == versions("runtime")


@pytest.mark.parametrize("name", ["kopf", "kubernetes", "protobuf"])
def test_an_install_without_the_lock_gets_no_later_major_version(name):
    requirements = applying(it for group in groups() for it in group.requirements)
    (requirement,) = (it for it in requirements if it.name == name)
    major = int(versions("runtime")[name].partition(".")[0])

    assert f"{major + 1}.0" not in requirement.specifier


def test_an_install_without_the_lock_gets_no_later_minor_version_of_kopf():
    requirements = applying(it for group in groups() for it in group.requirements)
    (requirement,) = (it for it in requirements if it.name == "kopf")
    major, minor, *_ = versions("runtime")["kopf"].split(".")

    assert f"{major}.{int(minor) + 1}.0" not in requirement.specifier
