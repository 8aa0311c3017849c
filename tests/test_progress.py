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


def test_a_long_stage_tells_a_log_the_time_that_is_left(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    said = ""
    with progress.stage("Rounding", 4) as bar:
        bar.update()
        for _ in range(2000):
            if "left" in (said := said + capsys.readouterr().err):
                break
            time.sleep(0.01)
    assert said.startswith("Rounding: 25%, about 00:0")
