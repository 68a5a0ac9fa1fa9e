"""Ctrl-C and SIGTERM, sent from inside the program so that each lands on an exact spot."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

PROGRAM = """
import asyncio, signal, sys, time, types
from backchat.__main__ import main

def press():
    signal.raise_signal(signal.SIGINT)

{spot}

class Command(types.ModuleType):
    @property
    def doctor(self):
        importing()
        return work

sys.modules["backchat.cli.doctor"] = Command("doctor")
main()
"""
WHILE_IMPORTING = """
class Finalised:
    def __del__(self):
        press()

class Named:
    def __set_name__(self, owner, name):
        press()

def importing():
    {line}

async def work(settings):
    print("went on")
"""
WHILE_WORKING = """
{before}

def importing():
    pass

async def work(settings):
    try:
        {line}
        await asyncio.sleep({seconds})
        print("went on")
    finally:
        await asyncio.sleep(0)
        {tidying}
        print("tidied")
"""
IN_THE_BACKGROUND = "signal.signal(signal.SIGINT, signal.SIG_IGN)"


def outcome(spot):
    command = [sys.executable, "-c", PROGRAM.format(spot=spot), "doctor"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines(), result.stderr


def working(line, before="", tidying="", seconds=10):
    return WHILE_WORKING.format(line=line, before=before, tidying=tidying, seconds=seconds)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("Finalised()", id="dropped"),
        pytest.param("type('Model', (), {'field': Named()})", id="wrapped"),
        pytest.param("try: press()\n    except BaseException: pass", id="swallowed"),
    ],
)
def test_no_library_can_mishandle_a_ctrl_c_while_it_is_imported(line):
    assert outcome(WHILE_IMPORTING.format(line=line)) == (130, [], "")


@pytest.mark.parametrize("before", ["", IN_THE_BACKGROUND], ids=["foreground", "background"])
def test_sigterm_lets_a_command_tidy_up(before):
    assert outcome(working("signal.raise_signal(signal.SIGTERM)", before)) == (130, ["tidied"], "")


def test_a_background_job_ignores_the_ctrl_c_meant_for_its_script():
    assert outcome(working("press()", IN_THE_BACKGROUND, seconds=0.05)) == (0, ["went on", "tidied"], "")


def test_a_second_ctrl_c_does_not_wait_for_the_tidying():
    assert outcome(working("press()", tidying="press(); time.sleep(10)")) == (130, [], "")
