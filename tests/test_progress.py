"""Stages are live on a terminal, and one line each in a log."""

import io
import time

from xnnquant import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_one_line_for_each_outer_stage(capsys):
    with progress.stage("Too quick to mention"):
        pass
    with progress.every_stage(), progress.stage("Outer", 3) as bar, progress.stage("Inner"):
        bar.update(3)
    assert capsys.readouterr().err == "Outer: 0 s\n"


def test_a_terminal_sees_a_stage_that_has_no_steps_while_it_runs(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with progress.stage("Lowering"):
        deadline = time.monotonic() + 60
        while not terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert terminal.getvalue().startswith("\rLowering: 00:")
