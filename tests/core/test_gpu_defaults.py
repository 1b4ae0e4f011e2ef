import importlib.util
import os

import pytest

from geoprobe.core import gpu_defaults

pytestmark = pytest.mark.quick


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "jax_plugins")
    return os.environ


def test_the_defaults_turn_off_autotuning_and_allow_the_whole_memory(environment):
    gpu_defaults.apply()
    first = dict(environment)
    assert "--xla_gpu_autotune_level=0" in first["XLA_FLAGS"].split()
    assert float(first["XLA_CLIENT_MEM_FRACTION"]) > 0.9
    gpu_defaults.apply()  # as in a child process
    assert environment == first


def test_a_users_settings_win(environment):
    environment |= {"XLA_FLAGS": "--xla_gpu_autotune_level=4"}
    environment |= {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}
    gpu_defaults.apply()
    flags = environment["XLA_FLAGS"].split()
    assert [flag for flag in flags if "autotune" in flag] == ["--xla_gpu_autotune_level=4"]
    assert "--xla_gpu_enable_triton_gemm=false" in flags
    assert "XLA_CLIENT_MEM_FRACTION" not in environment


def test_a_file_of_flags_is_left_alone():
    assert gpu_defaults.add_xla_flags("/etc/xla.flags") == "/etc/xla.flags"


def test_no_flag_is_set_without_a_gpu_backend(environment, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    gpu_defaults.apply()
    assert "XLA_FLAGS" not in environment
