import pytest
import torch

from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.models import build_model


def test_resnet20_has_the_published_number_of_parameters():
    assert sum(weight.numel() for weight in build_model("resnet20", 3, 32, 10).parameters()) == 269_722


@pytest.mark.parametrize(
    ("name", "side"), [("cnn", 9), ("resnet20", 9), pytest.param("googlenet", 32, marks=pytest.mark.slow)]
)
def test_a_model_in_training_gives_one_score_for_each_class(name, side):
    assert build_model(name, 3, side, classes=7)(torch.rand(2, 3, side, side)).shape == (2, 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("ResNet-18", "did you mean resnet18"),
        ("fcn_resnet50", "not cnn, mlp, resnet20 or a classifier"),
        ("squeezenet1_0", "cannot take images of 8×8 pixels; set `params.image_size`"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_reason(name, complaint):
    with pytest.raises(RecipeError, match=complaint):
        build_model(name, 3, 8, 10)
