"""The package's structure. `lint-imports` checks the order of its folders."""

import inspect
from graphlib import TopologicalSorter
from typing import Any, get_args

import numpy as np
import pytest

import dtensor as dt
from dtensor import api
from dtensor.blocked import as_blocked
from dtensor.solvers import methods


def test_no_modules_import_each_other():
    graph = pytest.importorskip("grimp").build_graph("dtensor", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()


def test_no_property_of_a_tensor_reads_it():
    tensor = as_blocked(np.full((5, 4, 3), 2.0))
    for name, _ in inspect.getmembers(type(tensor), lambda member: isinstance(member, property)):
        if name != "energy":
            getattr(tensor, name)
    with pytest.raises(AssertionError, match="measure_energy"):
        _ = tensor.energy
    assert tensor.meter.passes == 0
    assert tensor.measure_energy() == tensor.measure_energy() == tensor.energy == 240
    assert tensor.meter.passes == 1


def test_the_public_calls_have_real_types():
    calls = [dt.tucker, dt.cp, dt.plan, dt.select_rank, dt.open]
    for kind in dt.TuckerModel, dt.CPModel, dt.OnlineTucker:
        calls += [call for _, call in inspect.getmembers(kind, inspect.isfunction)]
    typed = {"x", "new", "block", "path", "rank", "ranks", "method", "mode", "fixed"}
    typed |= {"nonnegative", "center", "scale"}
    vague = [
        (call.__name__, name)
        for call in calls
        for name, parameter in inspect.signature(call).parameters.items()
        if name in typed and parameter.annotation in (Any, parameter.empty)
    ]
    assert vague == []
    assert {*get_args(api.TuckerMethod)} <= {*methods.named("tucker")}
    assert {*get_args(api.CpMethod)} <= {*methods.named("cp")}
