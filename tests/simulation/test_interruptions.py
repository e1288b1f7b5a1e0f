"""Runs that are stopped, timed out, or go wrong at some of their sites."""

import signal
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import simeon
from simeon.federation.timeouts import TaskTimeoutError, TimeLimit
from simeon.privacy import Noise


class Steps(simeon.Task):
    """Each site adds its data to the model, unless that is a function to call."""

    def initial(self, seed):
        return np.zeros(3)

    def train(self, model, data, context):
        return model + (data(context) if callable(data) else data)


def test_a_ban_outlasts_a_stop_in_the_same_round(tmp_path):
    def ban_and_stop(progress):
        progress.ban("site-3")
        return True

    settings = {"rule": "mean", "rounds": 2, "folder": tmp_path}
    simeon.simulate(Steps(), [1, 1, 1, 5], on_round=ban_and_stop, **settings)
    assert simeon.simulate(Steps(), [1, 1, 1, 5], resume=True, **settings).model[0] == 3


def test_a_round_that_a_site_could_not_measure_is_not_the_best():
    class Hard(Steps):
        def evaluate(self, model, data):
            round = np.round(model[0])
            if data is hard:
                return {"loss": np.inf if round == 2 else 30 / round}
            return {"loss": 1 / round}

    def hard(_):
        return 1

    run = simeon.simulate(Hard(), [1, 1, 1, hard], rule="mean", rounds=6, patience=3)
    assert run.curve("loss")[2] < run.curve("loss")[6]
    assert run.best_round.number == 6


def test_a_metric_that_is_finite_nowhere_is_noted():
    class Undefined(Steps):
        def evaluate(self, model, data):
            return {"auc": np.nan}

    assert "'auc'" in simeon.simulate(Undefined(), [1, 1, 1], rounds=1).rounds[0].note


def test_sys_exit_costs_only_that_site_its_round():
    run = simeon.simulate(Steps(), [1, 1, 1, lambda _: sys.exit("bad file")], rounds=1)
    assert "bad file" in run.rounds[0].rejected["site-3"]
    assert run.model[0] == pytest.approx(1)


@pytest.mark.parametrize("mode", ["clear", "committee"])
def test_a_run_lost_to_failures_names_the_cause_and_leaves_its_folder_free(mode, tmp_path):
    settings = {"rounds": 2, "mode": mode, "folder": tmp_path}
    with pytest.raises(simeon.RoundError, match="ZeroDivisionError"):
        simeon.simulate(Steps(), [1, *[lambda _: 1 / 0] * 3], **settings)
    assert simeon.simulate(Steps(), [1] * 4, **settings).model[0] == pytest.approx(2, abs=1e-3)


def test_a_run_with_noise_cannot_be_lengthened(tmp_path):
    settings = {"dp": Noise(level="local", epsilon=8.0), "folder": tmp_path}
    simeon.simulate(Steps(), [1, 1, 1], rounds=1, **settings)
    with pytest.raises(simeon.SettingError, match="whole privacy budget"):
        simeon.simulate(Steps(), [1, 1, 1], rounds=2, resume=True, **settings)


def test_state_that_overflowed_is_not_kept():
    def overflowing(context):
        seen.append(context.state.get("moment", np.zeros(1))[0])
        context.state["moment"] = np.array([np.inf if context.round == 2 else context.round], float)
        context.state["best loss"] = np.inf
        return 1

    seen = []
    simeon.simulate(Steps(), [1, 1, overflowing], rounds=4)
    assert seen == [0, 1, 1, 3]


def test_a_local_tensor_may_have_a_shape_of_its_own_at_each_site():
    class Factors(simeon.Task):
        local = "users"

        def initial(self, seed):
            return {"items": np.zeros(2), "users": np.zeros(0)}

        def train(self, model, data, context):
            users = model["users"] if len(model["users"]) else np.zeros(data)
            return {"items": model["items"] + 1, "users": users + 1}

    run = simeon.simulate(Factors(), [1, 2, 3], rounds=2)
    assert run.site_models["site-2"]["users"].tolist() == [2, 2, 2]


def test_attackers_can_have_a_schedule():
    run = simeon.simulate(
        Steps(), [1] * 4, rounds=2, attack="echo", attackers={"sites": ["site-0"], "start": 2}
    )
    assert [entry.attackers for entry in run.rounds] == [[], ["site-0"]]


def test_a_time_limit_lets_a_clean_up_finish():
    cleaned = []

    @contextmanager
    def tidy():
        yield
        time.sleep(0.1)
        cleaned.append(True)

    def work():
        with TimeLimit(0.02):
            with tidy():
                pass
            time.sleep(10)

    with pytest.raises(TaskTimeoutError):
        work()
    assert cleaned


def test_a_time_limit_that_ends_with_its_block_raises_nothing_else_and_leaves_no_timer(random):
    timeouts = 0
    for seconds in random.uniform(1e-6, 3e-5, 5000):
        try:
            with TimeLimit(seconds):
                sum(range(500))
        except TaskTimeoutError:
            timeouts += 1
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert timeouts


def test_sys_exit_at_one_record_costs_only_that_record_under_dp_sgd():
    class Guarded(Steps):
        def train(self, model, data, context):
            def per_record(rows):
                return sys.exit("diverged") if 0 in rows else np.ones((len(rows), 3))

            (gradient,) = context.dp.gradients(per_record, records=50, batch_size=50, steps=1)
            return model + gradient

    run = simeon.simulate(Guarded(), [1, 1, 1], rounds=1, dp=Noise(epsilon=8.0))
    np.testing.assert_allclose(run.model, 49 / 50 / 3**0.5, atol=0.07)
