"""The logit table yields the same tiles from the device, from a file and by recomputing."""

import jax
import numpy as np
import pytest

from geoprobe.scores.affine.tiles import row_tiles
from geoprobe.storage import scratch
from geoprobe.studies.common.text import logit_table

pytestmark = pytest.mark.quick


def test_tiles_within_the_budget_stay_on_the_device(monkeypatch):
    tile_rows = row_tiles(1).shape[1]
    states = np.random.default_rng(0).normal(size=(3 * tile_rows, 5)).astype("f4")
    monkeypatch.setattr(scratch, "ROOM_ON_A_CPU", 4 * tile_rows * 5)
    monkeypatch.setattr(logit_table, "_MAX_SPILLED_LOGITS", tile_rows * 5)
    monkeypatch.setattr(logit_table.devices, "memory", lambda: None)
    table = logit_table.LogitTable(jax.tree_util.Partial(jax.numpy.negative), states, 5)
    first, second = list(table), list(table)
    np.testing.assert_array_equal(np.concatenate(first), -states)
    np.testing.assert_array_equal(np.concatenate(second), -states)
    assert [isinstance(tile, jax.Array) for tile in first] == [True, False, True]
    assert first[0] is second[0] and first[2] is not second[2]
