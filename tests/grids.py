"""Builds a trace's grid from splits that a test supplies."""

from geoprobe.studies.trace.grid import build_grid
from geoprobe.studies.trace.options import TraceOptions


def build_uncached_grid(model, train, test, layers):
    return build_grid(model, train, test, TraceOptions(task=train, layers=layers, cache=False))
