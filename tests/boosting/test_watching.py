"""Callbacks, the progress bar and Ctrl-C."""

import io
import re
import signal
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from boosting_tools import assert_close, fit, slow

from jaxfit import FitInterrupted, Status, _status, fit_boosting


def test_a_callback_sees_every_tenth_round(X, y):
    seen = []
    model = fit(X, y, callback=seen.append)
    assert [int(so_far.n_trees) for so_far in seen] == list(range(10, 101, 10))
    assert_close(seen[2].predict(X), model.staged_predict(X)[29], 1e-5)
    np.testing.assert_array_equal(model.params["leaves"], fit(X, y).params["leaves"])


def test_a_callback_can_stop_the_fit(X, y):
    model = fit(X, y, callback=lambda so_far: so_far.n_trees >= 25)
    assert (model.n_trees, model.status) == (30, Status.STOPPED_EARLY)


def test_only_true_stops_the_fit(X, y):
    assert fit(X, y, callback=lambda so_far: io.StringIO().write(".")).n_trees == 100


def test_a_callback_is_refused_under_a_transform(X, y):
    with pytest.raises(TypeError, match="callback cannot run under jit"):
        jax.eval_shape(lambda: fit_boosting(X, y, callback=print))


def test_an_interrupt_holds_the_trees_so_far(X, y):
    def interrupt(so_far):
        if so_far.n_trees == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=r"The 20 rounds so far.*\.model") as caught:
        fit(X, y, callback=interrupt)
    assert isinstance(caught.value, FitInterrupted)
    assert_close(caught.value.model.predict(X), fit(X, y).staged_predict(X)[19], 1e-5)


@slow
def test_ctrl_c_stops_a_fit_that_would_run_for_hours():
    program = """
        import signal, numpy as np, jaxfit
        # A shell's background jobs ignore the signal.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(200_000, 10))
        try:
            jaxfit.fit_boosting(X, X.prod(axis=1), n_trees=500_000, max_depth=2, progress=True)
        except jaxfit.FitInterrupted as stop:
            print(stop.model.n_trees, np.isfinite(stop.model.train_loss).sum())
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            drawn = b""
            while not re.search(rb" [1-9]\d*/500000", drawn) and child.poll() is None:
                drawn += child.stderr.read(1)
            child.send_signal(signal.SIGINT)
            rounds, recorded = map(int, child.communicate(timeout=120)[0].split())
        finally:
            child.kill()
    assert 0 < rounds == recorded < 500_000


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream", "wanted", "is_long", "drawn"),
    [
        (Terminal, None, True, True),
        (Notebook, None, True, True),
        (io.StringIO, None, True, False),
        (Terminal, None, False, False),
        (Terminal, False, True, False),
        (io.StringIO, True, False, True),
    ],
)
def test_the_bar_is_drawn_for_someone_waiting(X, y, monkeypatch, stream, wanted, is_long, drawn):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(_status, "_QUIET_SECONDS", 0 if is_long else np.inf)
    fit(X, y, progress=wanted)
    last_line = sys.stderr.getvalue().split("\r")[-1]
    assert re.fullmatch(r"fit_boosting: 100%.* 100/100 .*rounds.*\n" if drawn else "", last_line)


@slow
def test_the_bar_neither_warns_in_a_notebook_without_widgets_nor_changes_the_process():
    program = """
        import multiprocessing, sys, threading, types
        notebook = types.SimpleNamespace(get_ipython=object)
        sys.modules.update({"ipykernel.zmqshell": notebook}, IPython=notebook, ipywidgets=None)
        from jaxfit._status import progress_bar
        with progress_bar("reading", None, True, "rows") as bar:
            bar.update(1_500_000)
        assert "tqdm.notebook" in sys.modules and threading.active_count() == 1
        multiprocessing.set_start_method("spawn")
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    drawn = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "reading: 1.50M rows" in drawn
    assert "Warning" not in drawn


def test_no_bar_is_drawn_under_a_transform(X, y, capsys):
    jax.eval_shape(lambda: fit_boosting(X, y, progress=True))
    assert capsys.readouterr() == ("", "")
