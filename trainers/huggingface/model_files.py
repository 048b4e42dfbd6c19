"""Saves a sharded model as `save_pretrained` would a whole one, with one file's tensors in memory at most."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shoal.trainers.huggingface import internals
from shoal.trainers.sharding.tensors import is_distributed
from shoal.trainers.state.safetensors_files import write_whole

FILE_BYTES = 2 * 10**9
"""A file is larger only if one layer is."""

Tensors = dict[str, Tensor]


def save_sharded(trainer: Trainer, folder: Path, save: Callable[[Tensors | None], None]) -> None:
    """All of the block's workers call this. `save` is the stock way, which takes a state dict."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    writes = trainer.args.should_save
    with _as_if_loaded_whole(model):
        if not internals.has_adapters(model):
            if writes:
                save({})
            _save_weights(model, folder, writes=writes)
        elif writes:  # PEFT gathers the adapters itself, and leaves the base model out.
            save(None)
        elif isinstance(model, PreTrainedModel):  # Its `save_pretrained` gathers only on the main process.
            model.get_adapter_state_dict()
        else:
            model.save_pretrained(folder, is_main_process=False)


@contextmanager
def _as_if_loaded_whole(model: Any) -> Iterator[None]:
    """Or transformers would gather all of a model that it has sharded itself."""
    config = getattr(model, "config", None)
    if (distributed := getattr(config, "distributed_config", None)) is None:
        yield
        return
    model.config.distributed_config = None
    try:
        yield
    finally:
        model.config.distributed_config = distributed


def _save_weights(model: nn.Module, folder: Path, *, writes: bool) -> None:
    files = _in_files(_saved_tensors(model))
    if writes:
        for stale in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, "model-*-of-*.safetensors"):
            for path in folder.glob(stale):
                path.unlink()
    places: dict[str, str] = {}
    size = 0
    for number, shards in enumerate(files, 1):
        tensors = _gathered(shards, keep=writes)
        if not writes:
            continue
        if isinstance(model, PreTrainedModel):
            tensors = revert_weight_conversion(model, tensors)
        name = f"model-{number:05}-of-{len(files):05}.safetensors" if files[1:] else SAFE_WEIGHTS_NAME
        write_whole({key: one.contiguous() for key, one in tensors.items()}, folder / name)
        places |= dict.fromkeys(tensors, name)
        size += sum(one.nbytes for one in tensors.values())
        del tensors
    if writes and files[1:]:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _saved_tensors(model: nn.Module) -> Tensors:
    state: Tensors = model.state_dict(keep_vars=True)
    if not isinstance(model, PreTrainedModel):
        return state
    # transformers finds tied tensors by their memory, so each gets a small one that stands for it.
    stand_ins = {id(one): torch.empty(1) for one in state.values()}
    ignored = internals.names_not_saved(model)
    named = {name: stand_ins[id(one)] for name, one in state.items() if name not in ignored}
    return {name: state[name] for name in remove_tied_weights_from_state_dict(named, model)}


def _in_files(state: Tensors) -> list[Tensors]:
    """A layer stays in one file, because several of its tensors may be saved as one."""
    files: list[Tensors] = [{}]
    filled = 0
    for _, names in groupby(state, _layer_of):
        layer = {name: state[name] for name in names}
        size = sum(one.numel() * one.element_size() for one in layer.values())
        if filled and filled + size > FILE_BYTES:
            files.append({})
            filled = 0
        files[-1] |= layer
        filled += size
    return files


def _layer_of(name: str) -> str:
    numbered = re.match(r"(.*?\.)??\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


@torch.no_grad()
def _gathered(shards: dict[str, Any], *, keep: bool) -> Tensors:
    tensors = {}
    for name, shard in shards.items():
        whole = shard.full_tensor() if is_distributed(shard) else shard
        if keep:
            tensors[name] = whole.detach().to("cpu", copy=True)
    return tensors
