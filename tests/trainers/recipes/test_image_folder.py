import numpy as np
import pytest
import torch
from PIL import Image

from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.image_folder import read_image_folder
from shoal.trainers.recipes.pictures import read_picture
from tests.support.image_files import write_pictures

TWO = {"red": 2, "blue": 2}


def everything(part):
    return part.__getitems__(range(len(part)))


def test_stray_files_are_left_out_and_a_fifth_is_held_out(tmp_path):
    write_pictures(tmp_path, red=10, blue=5)
    for stray in [".DS_Store", "red/Thumbs.db", "red/._0.png", "__MACOSX/red/0.png", "README.txt"]:
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("not a picture")
    write_pictures(tmp_path / ".ipynb_checkpoints", green=1)

    data = read_image_folder(tmp_path, 8, augment=True)

    assert data.classes == ["blue", "red"]
    assert (len(data.train), len(data.test)) == (12, 3)
    assert not set(data.train.paths) & set(data.test.paths)
    images, labels = everything(data.train)
    assert images.shape == (12, 3, 8, 8)
    assert images[:, 0, 0, 0].tolist() == (labels * 255).tolist()


def test_a_test_folder_that_lacks_a_class_keeps_the_labels_of_training(tmp_path):
    write_pictures(tmp_path / "Train", red=2, blue=2)
    write_pictures(tmp_path / "test", red=1)

    data = read_image_folder(tmp_path, 8, augment=False)

    assert len(data.train) == 4
    assert [data.classes[label] for label in data.test.labels] == ["red"]


def test_train_can_be_the_name_of_a_class(tmp_path):
    write_pictures(tmp_path, red=2, blue=2)
    (tmp_path / "red").rename(tmp_path / "train")

    assert read_image_folder(tmp_path, 8, augment=False).classes == ["blue", "train"]


def test_pictures_look_the_same_however_they_were_saved(tmp_path):
    write_pictures(tmp_path / "train", gray=0, red=1)
    write_pictures(tmp_path / "val", red=1)
    pixels = np.repeat(np.arange(0, 256, 16, dtype=np.uint8)[None], 16, axis=0)
    plain, folder = Image.fromarray(pixels), tmp_path / "train" / "gray"
    for mode in ["L", "RGB", "RGBA", "P"]:
        plain.convert(mode).save(folder / f"é {mode}.PNG")
    Image.fromarray(pixels.astype(np.uint16) * 257).save(folder / "deep.png")
    for name in ["deep.pgm", "deep.tif"]:
        Image.fromarray(pixels.astype(np.uint16) * 257).save(folder / name)
    Image.fromarray(pixels.astype(np.int32) * 257).save(folder / "integers.tif")
    Image.fromarray(pixels.astype(np.int32)).save(folder / "small integers.tif")
    Image.fromarray(pixels.astype(np.float32) / 255).save(folder / "floats.tif")
    plain.convert("CMYK").save(folder / "print.tif")
    turned = Image.Exif()
    turned[0x0112] = 6
    for name in ["turned.png", "turned.tif"]:
        plain.transpose(Image.Transpose.ROTATE_90).save(folder / name, exif=turned)

    images, labels = everything(read_image_folder(tmp_path, 8, augment=False).train)

    assert len(images[labels == 0]) == 13
    assert (images[labels == 0] == images[0]).all()


def test_a_damaged_picture_is_named(tmp_path):
    write_pictures(tmp_path, red=2, blue=2)
    (tmp_path / "red" / "0.png").write_bytes(b"")

    with pytest.raises(RecipeError, match=r"red/0\.png is damaged"):
        everything(read_image_folder(tmp_path, 8, augment=False).train)


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        ({".": {"red": 3}}, "two or more classes; it has 1"),
        ({".": {"red": 1, "blue": 1}}, "leaves none to test on"),
        ({"train": {"red": 1, "blue": 1}, "val": {"green": 1}}, "none to train on for: green"),
        ({"val": TWO, "test": TWO}, "no training split"),
        ({"fold1": TWO, "fold2": TWO}, "either could be the classes"),
        ({"train_a": TWO, "train_b": TWO, "test": TWO}, "several folders to train on"),
    ],
)
def test_a_folder_that_cannot_be_learnt_from_is_refused(tmp_path, layout, complaint):
    for name, counts in layout.items():
        write_pictures(tmp_path / name, **counts)

    with pytest.raises(RecipeError, match=complaint):
        read_image_folder(tmp_path, 8, augment=False)


def write_folders(root, *folders):
    """Five pictures in each, all of different colours."""
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(5):
            Image.new("RGB", (8, 8), (number, index, 0)).save(root / folder / f"{index}.png")


def folders_of(part, root):
    return {path.parent.relative_to(root).as_posix() for path in part.paths}


@pytest.mark.parametrize(
    ("train", "test", "other"),
    [
        ("training/{}", "validation/{}", "testing/{}"),
        ("Training/{}", "Testing/{}", None),
        ("training_set/{}", "test_set/{}", "single_prediction"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred/seg_pred"),
        ("TrainData/{}", "TestData/{}", None),
        ("trainset/{}", "devset/{}", None),
        ("train2017/{}", "val2017/{}", "test2017"),
        ("train/{}", "eval/{}", "train_extra/{}"),
        ("{}/train", "{}/test", None),
        ("{}", "test/{}", None),
    ],
)
def test_splits_are_known_by_their_usual_names_and_never_become_classes(tmp_path, train, test, other):
    train, test, other = (
        {form.format(name) for name in ("day", "night") if form} for form in (train, test, other)
    )
    write_folders(tmp_path, *train, *test, *other)

    data = read_image_folder(tmp_path, 8, augment=False)

    assert data.classes == ["day", "night"]
    assert (folders_of(data.train, tmp_path), folders_of(data.test, tmp_path)) == (train, test)
    assert data.test.labels.tolist() == [0] * 5 + [1] * 5


@pytest.mark.parametrize(
    "folders",
    [
        ["bullet_train", "test_tube", "zebra"],
        ["invalid", "valid"],
        ["test_negative", "test_positive"],
        ["beach", "train_station/indoor", "train_station/outdoor"],
    ],
)
def test_classes_may_have_a_split_s_word_in_their_names(tmp_path, folders):
    write_folders(tmp_path, *folders)

    classes = read_image_folder(tmp_path, 8, augment=False).classes

    assert classes == sorted({folder.partition("/")[0] for folder in folders})


@pytest.mark.parametrize(
    ("folders", "complaint"),
    [
        (["training", "validation"], "no training split with a subfolder for each class"),
        (["train_images", "test_images"], "no training split with a subfolder for each class"),
        (["seg_train", "seg_test"], "no training split with a subfolder for each class"),
        (["cat", "dog", "test"], "test is named like a split"),
    ],
)
def test_splits_without_classes_are_refused(tmp_path, folders, complaint):
    write_folders(tmp_path, *folders)

    with pytest.raises(RecipeError, match=complaint):
        read_image_folder(tmp_path, 8, augment=False)


def test_the_log_says_which_pictures_are_not_used(tmp_path, capsys):
    write_folders(tmp_path, "train/day", "train/night", "val")
    (tmp_path / "train/day/phone.HEIC").touch()

    read_image_folder(tmp_path, 8, augment=False)

    assert capsys.readouterr().out.splitlines() == [
        "2 classes (day, night): 8 pictures to train on, and 2 to test on, held out from them.",
        "Not used: 1 picture of type .HEIC.",
        f"Not used: 5 pictures in {tmp_path / 'val'}.",
    ]


@pytest.mark.parametrize(
    ("form", "extra", "note"),
    [
        ("{}", "cat/raw/a.cr2", "Not used: 1 picture of type .cr2."),
        ("train/{}", "train/cat/raw/a.cr2", "Not used: 1 picture of type .cr2."),
        ("{}", "docs/d.svg", "Not used: 1 picture of type .svg."),
        ("train/{}", "eval_results/plots/x.png", "eval_results."),
        ("{0}/indoor {0}/outdoor", "README", "The outer ones are used."),
    ],
)
def test_what_lies_around_the_classes_gets_a_note(tmp_path, capsys, form, extra, note):
    write_folders(tmp_path, *form.format("cat").split(), *form.format("dog").split())
    (tmp_path / extra).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / extra).touch()

    assert read_image_folder(tmp_path, 8, augment=False).classes == ["cat", "dog"]
    assert note in capsys.readouterr().out


def test_no_class_vanishes_for_its_format_or_for_being_linked(tmp_path):
    root = tmp_path / "pictures"
    write_folders(root, "day", "night", "../elsewhere")
    for name in ("dawn", "dusk"):
        (root / name).mkdir()
    Image.new("RGB", (8, 8)).save(root / "dawn/download.jfif", "JPEG")
    (root / "dusk/more").symlink_to(tmp_path / "elsewhere")
    (root / "dusk/loop").symlink_to(root)
    data = read_image_folder(root, 8, augment=False)
    assert (data.classes, len(data.train) + len(data.test)) == (["dawn", "day", "dusk", "night"], 16)

    (root / "dawn/download.jfif").rename(root / "dawn/phone.heic")
    with pytest.raises(RecipeError, match=r"phone\.heic is in a format that cannot be read"):
        read_image_folder(root, 8, augment=False)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("form", ["RGBA.png", "LA.png", "RGBA.webp", "P.png", "P.gif", "I;16.png"])
def test_ink_on_a_clear_ground_stays_visible(tmp_path, form, ink, ground):
    drawn = np.eye(8, dtype=bool)
    mode, path = form.partition(".")[0], tmp_path / form
    if mode == "P":
        picture = Image.fromarray(drawn.astype(np.uint8))
        picture.putpalette([ink] * 6)
        picture.save(path, transparency=0, optimize=False)
    elif mode == "I;16":
        Image.fromarray(np.where(drawn, ink * 257, 1000).astype(np.uint16)).save(path, transparency=1000)
    else:
        picture = Image.new(mode[:-1], (8, 8), (ink,) * (len(mode) - 1))
        picture.putalpha(Image.fromarray(drawn))
        picture.save(path, lossless=True)

    assert (np.asarray(read_picture(path)) == np.where(drawn, ink, ground)[..., None]).all()


def test_values_that_no_viewer_could_show_are_refused(tmp_path):
    Image.fromarray(np.array([[-1000, 3000]], np.float32)).save(tmp_path / "scan.tif")
    with pytest.raises(RecipeError, match="values run from -1000 to 3000"):
        read_picture(tmp_path / "scan.tif")

    for name, value in [("dark", 20), ("bright", 100)]:
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / name / f"{number}.png")
    with pytest.raises(RecipeError, match="all look blank"):
        read_image_folder(tmp_path, 8, augment=False)


def test_crops_follow_torch_s_global_generator(tmp_path):
    write_pictures(tmp_path, red=2, blue=2)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)).save(
        tmp_path / "blue/0.png"
    )
    train = read_image_folder(tmp_path, 8, augment=True).train

    def crops(seed):
        torch.manual_seed(seed)
        return train.__getitems__([0] * 4)[0]

    assert crops(1).equal(crops(1))
    assert not crops(1).equal(crops(2))
    assert len(crops(1).unique(dim=0)) == 4
