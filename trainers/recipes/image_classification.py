"""The recipe `image-classification`."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from shoal.recipes import ImageClassification
from shoal.trainers import Loop
from shoal.trainers.recipes.datasets import load_dataset
from shoal.trainers.recipes.images import ImageData, Preparation
from shoal.trainers.recipes.models import build_model, input_shape
from shoal.trainers.recipes.onnx_export import export_onnx
from shoal.trainers.recipes.optimizers import build_optimizer, build_schedule

DEFAULT_EPOCHS = {"digits": 30, "mnist": 3, "fashion-mnist": 3, "cifar10": 30, "cifar100": 30, "folder": 30}


def train(params: ImageClassification) -> None:
    torch.manual_seed(params.seed)
    data = load_dataset(params)
    channels, side = input_shape(params, data)
    prepare = Preparation(data, channels, side)
    model = build_model(params.model, channels, side, len(data.classes), params.depth)
    epochs = params.epochs or DEFAULT_EPOCHS[params.dataset]
    optimizer = build_optimizer(model, params)
    schedule = build_schedule(optimizer, params, steps=epochs * len(data.train) // params.batch_size)

    loop = Loop(
        model,
        optimizer,
        data.train,
        batch_size=params.batch_size,
        epochs=epochs,
        lr_scheduler=schedule,
        micro_batch=params.micro_batch,
        collate_fn=tuple,  # An `ImageSet` gives whole batches.
        loader_workers=params.loader_workers,
        max_grad_norm=params.max_grad_norm,
        bf16=params.bf16,
        seed=params.seed,
    )

    def score(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"accuracy": (model(prepare(batch[0])).argmax(dim=1) == batch[1]).double().mean()}

    at_once = min(params.micro_batch or params.batch_size, 256)
    for _ in loop.epochs():
        for images, labels in loop.batches():
            if len(images) == 1:
                # An epoch's last batch or micro-batch can be one image, which BatchNorm may refuse.
                images, labels = torch.cat([images, images]), torch.cat([labels, labels])
            inputs = prepare(images, augment=params.augment)
            loop.step(cross_entropy(model(inputs), labels))
        loop.report(**loop.evaluate(data.test, score, batch_size=at_once))

    if loop.is_leader:
        export(model, params, data, prepare, loop.output_dir)


def export(
    model: nn.Module, params: ImageClassification, data: ImageData, prepare: Preparation, folder: Path
) -> None:
    """Writes the weights, and what someone without Shoal needs in order to use them."""
    # Copies, because a view would drag the whole buffer behind it into the file.
    weights = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    torch.save(weights, folder / "model.pt")
    description = {
        "format": 1,
        "model": params.model,
        "depth": params.depth,
        "classes": data.classes,
        "channels": prepare.channels,
        "image_size": prepare.side,
        "mean": prepare.mean,
        "std": prepare.std,
    }
    (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n")
    if params.onnx:
        images, _ = data.test.__getitems__(range(min(len(data.test), 8)))
        export_onnx(model, prepare(images), folder / "model.onnx")
