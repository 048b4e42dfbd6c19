"""Cutting a pipeline in other places moves state with its layers, or says why it cannot."""

import pytest
import torch

from shoal.trainers.state.sharded.reading import Unread
from shoal.trainers.state.sharded.stages import state_for

WEIGHT = Unread(torch.zeros(2, 2))


def stage(*names, lr=0.1, loose=(), **registered):
    group = {"lr": lr, "params": list(range(len(names)))}
    optimizer = {"state": {name: {"moment": name} for name in names}, "param_groups": [group]}
    return {
        "model": dict.fromkeys(names, WEIGHT),
        "model_settings": {"trained": dict.fromkeys(names, True), "modules": {}},
        "stepper": {"optimizer": optimizer, "groups": [list(names)], "loose_parameters": list(loose)},
        "registered": registered,
    }


def test_what_is_kept_under_a_layers_name_moves_with_it():
    saved = [
        stage("a.w", "b.w", ema={"count": 3, "module.a.w": "a", "module.b.w": "b"}),
        stage("c.w", ema={"count": 4, "module.c.w": "c"}),
    ]
    state = state_for(saved, stage("b.w", "c.w", ema={}))
    assert state["registered"] == {"ema": {"count": 3, "module.b.w": "b", "module.c.w": "c"}}
    assert state["stepper"]["optimizer"] == stage("b.w", "c.w")["stepper"]["optimizer"]


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"lr": 0.2}, "the same groups and settings"),
        ({"loose": [WEIGHT]}, {"loose": [WEIGHT]}, "parameters outside the model"),
        ({"ema": {"shadows": [WEIGHT]}}, {"ema": {"shadows": [WEIGHT]}}, "'ema' holds weights by position"),
    ],
)
def test_what_cannot_move_is_refused_only_if_the_cut_has_changed(first, second, reason):
    saved = [stage("a.w", **first), stage("b.w", **second)]
    assert state_for(saved, stage("b.w", **second)) == saved[1]
    with pytest.raises(RuntimeError, match=reason):
        state_for(saved, stage("a.w", "b.w", **first))
