"""Every test is in a tier, and a make target runs each tier."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.tiers import TIERS

MAKEFILE = (ROOT / "Makefile").read_text("utf-8")
SAMPLES = {
    "test_plain.py": """
import pytest

@pytest.fixture
def store(): pass
@pytest.fixture
def model(store): pass

def test_on_fakes(): pass
def test_on_a_model(model): pass
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_on(database): pass
@pytest.mark.integration
def test_marked(): pass
@pytest.mark.smoke
def test_front_end(model): pass
@pytest.mark.slow
def test_long(model): pass
""",
    "test_torch.py": "'''\nimport torch\n'''\nprint('imported test_torch')\ndef test_on_torch(): pass",
}


def run_tier(folder, tier, files):
    for name, source in files.items():
        (folder / name).write_text(source)
    (folder / "pytest.ini").write_text(f"[pytest]\naddopts = -m 'not slow'\npythonpath = '{ROOT.as_posix()}'")
    options = ["--disable-plugin-autoload", "-p", "tests.support.tiers", "-qsrA", "--tier", tier]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("tier", "expected"),
    [
        ("fast", ["on_fakes", "on[sqlite]"]),
        ("smoke", ["front_end"]),
        ("integration", ["on_a_model", "on[postgresql]", "marked", "on_torch"]),
        ("slow", ["long"]),
    ],
)
def test_a_test_is_in_one_tier_by_its_marks_fixtures_and_imports(tmp_path, tier, expected):
    output = run_tier(tmp_path, tier, SAMPLES).stdout
    assert re.findall(r"^PASSED \S+::test_(\S+)", output, re.M) == expected
    assert ("imported test_torch" in output) == (tier in ("integration", "slow"))


@pytest.mark.parametrize(
    ("tier", "test", "message"),
    [
        ("fast", "def test_it(request): request.getfixturevalue('browser')", "mark it `integration`"),
        ("fast", "def test_it(): import torch", "ModuleNotFoundError"),
        ("smoke", "@pytest.mark.smoke\ndef test_it(browser): pass", "needs more than `make test` installs"),
    ],
)
def test_a_daily_test_that_needs_more_than_make_test_installs_fails(tmp_path, tier, test, message):
    source = f"import pytest\n@pytest.fixture\ndef browser(): pass\n{test}"
    result = run_tier(tmp_path, tier, {"test_it.py": source})
    assert result.returncode != 0 and message in result.stdout + result.stderr


def test_a_make_target_runs_each_tier_whole_and_ci_runs_all_but_the_slow_one():
    recipes = dict(re.findall(r"^([\w-]+):.*\n((?:\t.*\n)+)", MAKEFILE, re.M))
    whole = {target: re.findall(r"--tier (\w+) (?!tests/)", recipe) for target, recipe in recipes.items()}
    in_ci = re.findall(r"^make ([\w-]+) *(?:#.*)?$", (ROOT / ".ci" / "run").read_text("utf-8"), re.M)
    assert {tier for tiers in whole.values() for tier in tiers} == set(TIERS)
    assert {tier for target in in_ci for tier in whole[target]} == set(TIERS) - {"slow"}


def test_every_file_with_tests_is_found_by_pytest_or_named_by_a_make_target():
    not_found = [
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "tests").rglob("*.py")
        if not path.name.startswith("test_")
        and re.search(r"^(async )?def test_", path.read_text("utf-8"), re.M)
    ]
    assert [name for name in not_found if name not in MAKEFILE] == []
