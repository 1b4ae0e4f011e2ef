import functools
import threading

import jax
import jax.numpy as jnp
import pytest

import geoprobe as gp
from geoprobe.core.errors import collect_notices, notify
from geoprobe.core.threads import side_by_side
from geoprobe.finders.minimise import cosine_adam, minimise

pytestmark = pytest.mark.quick


def test_results_and_notices_keep_the_jobs_order_when_the_second_ends_first():
    ended = threading.Event()

    def first():
        assert ended.wait(60)
        notify("first")
        return jnp.ones(1).dtype

    def second():
        notify("second")
        ended.set()
        return 2

    with pytest.warns(gp.Notice) as warned, collect_notices() as notes, jax.enable_x64(True):
        assert side_by_side([first, second], "", at_once=True) == [jnp.float32, 2]
    assert notes == [str(warning.message) for warning in warned] == ["first", "second"]


def test_an_error_comes_after_its_jobs_notices_and_before_later_errors():
    def fail(name):
        notify(f"note of {name}")
        raise gp.InputError(name)

    jobs = [functools.partial(fail, name) for name in "ab"]
    with pytest.warns(gp.Notice) as warned, pytest.raises(gp.InputError, match="^a$"):
        side_by_side(jobs, "", at_once=True)
    assert [str(warning.message) for warning in warned] == ["note of a"]


@pytest.mark.parametrize(
    ("at_once", "count", "backend"), [(False, 1, "cpu"), (True, 2, "cpu"), (True, 1, "gpu")]
)
def test_only_a_single_cpu_device_uses_threads(monkeypatch, at_once, count, backend):
    monkeypatch.setattr(jax, "device_count", lambda: count)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert side_by_side([threading.get_ident], "", at_once) == [threading.get_ident()]


@pytest.mark.parametrize("cause", [KeyboardInterrupt, gp.InputError])
def test_a_fit_stops_when_its_result_is_no_longer_wanted(cause):
    begun, steps = threading.Event(), []

    def fail():
        assert begun.wait(60)
        raise cause

    def loss_and_gradient(point, batch):
        steps.append(batch)
        begun.set()
        return point.sum(), point

    def fit():
        minimise(loss_and_gradient, jnp.ones(2), range(10**5), cosine_adam(0.1, 10**5))

    with pytest.raises(cause):
        side_by_side([fail, fit], "", at_once=True)
    assert 0 < len(steps) < 10**5
