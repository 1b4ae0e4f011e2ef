import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.core import devices
from tests import on_devices, tiny


@pytest.mark.parametrize(
    "workload", ["parts", "studies", pytest.param("hosts", marks=pytest.mark.slow)]
)
def test_sharded_weights_and_split_rows_give_the_results_of_one_device(
    tiny_folder, inputs, tmp_path, workload
):
    """On one host with four devices, and on two with one each."""
    hosts = 2 if workload == "hosts" else 1
    families = tmp_path / "families"
    # With the trained GPT-2, these have experts, a recurrence, and each kind of norm and cache.
    for kind in ("Gemma4Text experts", "Qwen3_5Text") if workload == "parts" else ():
        tiny.save_random(families / kind, kind, **tiny.FAMILIES[kind])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "41"[hosts - 1]}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    command = [sys.executable, "-m", "tests.on_devices", workload, tiny_folder, inputs, families]
    workers = [
        subprocess.Popen(
            [*command, tmp_path / f"{index}.npz", *[address, str(index)] * (hosts > 1)],
            env=environment,
            cwd=Path(__file__).parent.parent,
        )
        for index in range(hosts)
    ]
    try:
        one_device = on_devices.compute(workload, tiny_folder, inputs, families)
        assert [worker.wait(900) for worker in workers] == [0] * hosts
    finally:
        for worker in workers:
            worker.kill()
    for index in range(hosts):
        found = np.load(tmp_path / f"{index}.npz")
        for name, expected in one_device.items():
            assert expected.size, name
            if expected.dtype.kind == "U":
                np.testing.assert_array_equal(found[name], expected)
            else:
                np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)


@pytest.mark.quick
def test_batches_and_sharding_follow_the_devices_memory(tmp_path, monkeypatch):
    assert devices.batch(256, 1000, 8192) == 256
    folder, sharded = tiny.save_random(tmp_path), []
    monkeypatch.setattr(
        devices, "shard", lambda array: sharded.append(1) or devices.replicate(array)
    )
    for memory, batch, shards in ((80e9, 8192, False), (8e6, 512, False), (1e5, 8, True)):
        monkeypatch.setattr(devices, "memory", lambda memory=memory: memory)
        assert devices.batch(256, 1000, 8192) == batch
        assert gp.load_model(folder).network.decoder and bool(sharded) == shards
