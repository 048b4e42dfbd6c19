"""The built-in recipes' parameters, kept apart from their code so that checking a spec needs no torch."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from shoal.spec_fields import Section

DatasetName = Literal["digits", "mnist", "fashion-mnist", "cifar10", "cifar100", "folder"]


class ImageClassification(Section):
    """Trains an image classifier from scratch, and reports its test `accuracy` after each epoch."""

    dataset: DatasetName = "digits"
    path: str | None = Field(
        None,
        min_length=1,
        description="A folder on every node, or an `s3://` prefix. Without it, the data is downloaded.",
    )
    model: str = Field("cnn", min_length=1, description="`cnn`, `mlp`, `resnet20`, or one of torchvision's.")
    depth: int = Field(
        1, ge=1, le=100, description="The hidden layers of `mlp`, or convolutions per stage of `cnn`."
    )
    image_size: int | None = Field(None, ge=8, le=1024, description="The side of the model's input.")
    augment: bool = True
    epochs: int | None = Field(None, ge=1, description="The default depends on the dataset.")
    batch_size: int = Field(128, ge=1, description="The global batch.")
    micro_batch: int | None = Field(None, ge=1, description="The most images in one forward pass.")
    loader_workers: int = Field(
        0, ge=0, le=256, description="Processes that load each worker's batches ahead."
    )
    optimizer: Literal["sgd", "adamw", "lars", "lamb"] = "sgd"
    lr: float | None = Field(None, gt=0, description="The peak rate. The default depends on the optimiser.")
    lr_scaling: Literal["none", "linear", "sqrt"] = Field(
        "none", description="How the rate follows the batch."
    )
    base_batch_size: int = Field(
        128, ge=1, description="The batch that `lr` is meant for, under `lr_scaling`."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="For SGD and LARS.")
    max_grad_norm: float | None = Field(None, gt=0)
    bf16: bool | None = Field(None, description="Mixed precision. By default, on GPUs that have it.")
    weight_decay: float = Field(5e-4, ge=0)
    schedule: Literal["cosine", "linear", "polynomial", "step", "constant"] = "cosine"
    warmup: float = Field(0.1, ge=0, lt=1, description="The share of training in which the rate rises.")
    onnx: bool = Field(True, description="Also export the result as ONNX, which takes some seconds.")
    seed: int = Field(0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _path_fits_dataset(self) -> Self:
        if self.dataset == "folder" and self.path is None:
            raise ValueError("the dataset `folder` needs a path")
        if self.dataset == "digits" and self.path is not None:
            raise ValueError("a path is given, so name its dataset too: the default, `digits`, takes none")
        return self


RECIPES: dict[str, type[BaseModel]] = {"image-classification": ImageClassification}
"""Each recipe's name, and the model of its `params`."""

RECIPE_METRICS = {"image-classification": ("accuracy", "loss")}
"""What each recipe reports, and so what a search can judge it by."""
