"""The command that checks a user's device."""

import pytest

from optim_rules import check

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_it_prints_a_table(capsys):
    assert check.main(["--small", "Row-wise"]) == 0
    assert "| Row-wise Adagrad, bags of 8 | equal |" in capsys.readouterr().out


def test_it_fails_if_absent_rows_do_not_catch_up(capsys, monkeypatch):
    monkeypatch.setattr("optim_rules._catch_up.choice.CatchUp.advance", lambda *x: x[-1].members)
    assert check.main(["--small", "RMSProp"]) == 1
    assert "| DIFFERS |" in capsys.readouterr().out
