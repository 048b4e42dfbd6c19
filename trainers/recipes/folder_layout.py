"""Works out which subfolders of an image folder are splits and which are classes, or refuses to guess."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from shoal.trainers.recipes import RecipeError
from shoal.trainers.recipes.pictures import SUFFIXES, UNREADABLE_SUFFIXES

Pictures = dict[str, list[Path]]
"""The files of each class."""

_Parts = tuple[str, ...]
_Tree = dict[str, list[_Parts]]
"""The pictures under each subfolder, as paths from that subfolder."""

_TRAIN = ("train", "training")
_TEST = ("val", "valid", "validation", "validate", "dev", "eval", "evaluation", "test", "testing", "holdout")
"""The names of a test split, in order of preference."""
_NEVER_A_CLASS = ("training", "val", "validation", "test", "testing")
_PART = re.compile(r"(fold|split|part|batch|shard)[ _-]*\d+", re.IGNORECASE)
_STRAY = (".", "__MACOSX", "@eaDir")
"""The names of what desktops, archivers and notebooks scatter among pictures."""
_ADVICE = "Arrange them as train/CLASS/ and, if you have test pictures, val/CLASS/"


@dataclass(frozen=True)
class FolderLayout:
    train: Pictures
    test: Pictures
    notes: list[str]
    """For the job's log: what is trained on, tested on and left out."""


def read_layout(path: Path) -> FolderLayout:
    """Without test pictures that have classes, a fifth of each class is held out."""
    if not path.is_dir():
        raise RecipeError(f"{path} is not a folder")
    files = _files(path)
    tree = _subtrees([parts for parts in files if _is_picture(parts)])
    doubts: list[str] = []
    train, test = _split(path, tree, doubts)
    if len(train) < 2:
        raise RecipeError(
            f"{path} needs a subfolder of pictures for each of two or more classes; it has {len(train)}"
        )
    if unknown := sorted(test.keys() - train.keys()):
        raise RecipeError(f"{path} has test pictures but none to train on for: {', '.join(unknown)}")
    source = "from the folder's own test split" if test else "held out from them"
    if not test:
        test = {name: pictures[1::5] for name, pictures in train.items()}
        train = {name: sorted(set(pictures) - set(test[name])) for name, pictures in train.items()}
        if not any(test.values()):
            raise RecipeError(f"{path} has one picture of each class, which leaves none to test on")
    counts = [sum(map(len, part.values())) for part in (train, test)]
    names = ", ".join(sorted(train)[:10]) + ", ..." * (len(train) > 10)
    summary = (
        f"{len(train):,} classes ({names}): {counts[0]:,} pictures to train on, "
        f"and {counts[1]:,} to test on, {source}."
    )
    unused = _unused(path, files, train, test) if sum(counts) < len(files) else []
    return FolderLayout(train, test, [summary, *doubts, *unused])


def _files(path: Path) -> list[_Parts]:
    """The pictures, readable or not. A split or a class may be a link to a folder."""
    found: list[_Parts] = []

    def visit(folder: Path, parts: _Parts, above: set[Path]) -> None:
        if (real := folder.resolve()) in above:
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.startswith(_STRAY):
                continue
            if entry.is_dir():
                visit(Path(entry), (*parts, entry.name), above | {real})
            elif (suffix := _suffix(entry.name)) in SUFFIXES or suffix in UNREADABLE_SUFFIXES:
                found.append((*parts, entry.name))

    visit(path, (), set())
    return found


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_picture(parts: _Parts) -> bool:
    return _suffix(parts[-1]) in SUFFIXES


def _subtrees(files: list[_Parts]) -> _Tree:
    tree: _Tree = {}
    for first, *rest in files:
        if rest:
            tree.setdefault(first, []).append(tuple(rest))
    return tree


def _classes(folder: Path, files: list[_Parts]) -> Pictures:
    tree = _subtrees(files)
    if list(tree) == [folder.name] and _subtrees(tree[folder.name]):  # Unzipping doubles a folder.
        return _classes(folder / folder.name, tree[folder.name])
    return {name: [folder.joinpath(name, *parts) for parts in below] for name, below in tree.items()}


def _stems(name: str) -> set[str]:
    found = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {re.sub("(set|data|images)$", "", word) for word in found} - {""}


def _qualifiers(name: str) -> frozenset[str]:
    """What a name says besides its split: nothing in `val2017` or `test_set`, and `tube` in `test_tube`."""
    return frozenset(_stems(name) - {*_TRAIN, *_TEST})


def _named(names: list[str], words: tuple[str, ...]) -> list[str]:
    """The names that contain one of the words, as `seg_train` or `val2017` do, the plainest first."""

    def rank(name: str) -> tuple[bool, int] | None:
        stems = _stems(name)
        return next(((name.lower() not in words, n) for n, word in enumerate(words) if word in stems), None)

    ranks = {name: found for name in names if (found := rank(name))}
    return sorted(ranks, key=ranks.__getitem__)


def _split(path: Path, tree: _Tree, doubts: list[str]) -> tuple[Pictures, Pictures]:
    """A name alone does not make a split: `train`, `bullet_train` and `test_tube` can be classes."""
    inner = {name: _classes(path / name, files) for name, files in tree.items()}
    trains, tests = _named(list(tree), _TRAIN), _named(list(tree), _TEST)
    tests = [name for name in tests if name not in trains[:1]]
    only_splits = bool(tree) and len({*trains, *tests}) == len(tree)
    if only_splits:
        splits = trains
    else:
        splits = [
            name
            for name in trains
            if (inner[name] and name.lower() in _TRAIN)
            or any(inner[name].keys() & inner[other].keys() for other in tests)
        ]
    if len(splits) > 1 and splits[0].lower() not in _TRAIN:
        raise RecipeError(f"{path} has several folders to train on: {', '.join(splits)}. {_ADVICE}")
    if splits and inner[splits[0]]:
        train = inner[splits[0]]
        tests = [name for name in tests if not _qualifiers(name) or inner[name].keys() & train.keys()]
        return train, next((inner[name] for name in tests if inner[name]), {})
    qualifiers = set(map(_qualifiers, tree))
    # `seg_train` and `seg_test` differ only in their split, unlike `test_positive` and `test_negative`.
    if only_splits and (len(qualifiers) == 1 or not all(qualifiers)):
        raise RecipeError(
            f"{path} has splits ({', '.join(tree)}), but no training split with a subfolder for each class. "
            f"{_ADVICE}"
        )
    return _classes_first(path, tree, inner, doubts)


def _classes_first(
    path: Path, tree: _Tree, inner: dict[str, Pictures], doubts: list[str]
) -> tuple[Pictures, Pictures]:
    """The subfolders are the classes. They may each hold the splits, or lie beside a test split."""
    classes = {name: [path.joinpath(name, *parts) for parts in files] for name, files in tree.items()}
    for name in _named(list(tree), _TEST):
        if inner[name] and inner[name].keys() <= classes.keys() - {name}:
            del classes[name]
            return classes, inner[name]
    below = sorted({name for folders in inner.values() for name in folders})
    trains, tests = _named(below, _TRAIN), _named(below, _TEST)
    if len(trains) == 1 and all(trains[0] in folders for folders in inner.values()):
        held_out = next((name for name in tests if name != trains[0]), "")
        test = {name: folders[held_out] for name, folders in inner.items() if held_out in folders}
        return {name: folders[trains[0]] for name, folders in inner.items()}, test
    if len(tree) > 1 and len(below) > 1 and all(len(folders) == len(below) for folders in inner.values()):
        doubt = (
            f"subfolders of {path} ({', '.join(list(tree)[:5])}) all hold the same folders "
            f"({', '.join(below[:5])}), so either could be the classes."
        )
        if all(map(_PART.fullmatch, tree)):
            raise RecipeError(f"the {doubt} {_ADVICE}")
        doubts.append(f"The {doubt} The outer ones are used.")
    if len(tree) > 2 and (splits := [name for name in tree if name.lower() in _NEVER_A_CLASS]):
        raise RecipeError(f"{path / splits[0]} is named like a split, but lies among classes. {_ADVICE}")
    return classes, {}


def _unused(path: Path, files: list[_Parts], train: Pictures, test: Pictures) -> list[str]:
    """Refuses to go on without a whole class, if only the format of its pictures keeps it out."""
    used = {picture for part in (train, test) for pictures in part.values() for picture in pictures}
    depth = len(path.parts)
    tops = {picture.parts[depth] for picture in used}
    unused = [parts for parts in files if path.joinpath(*parts) not in used]
    readable = {parts[:-1] for parts in files if _is_picture(parts)}
    used_folders = {picture.parts[depth:-1] for picture in used}
    classes = {folder[: n + 1] for folder in used_folders for n, name in enumerate(folder) if name in train}
    for parts in unused:
        if any(parts[:n] in classes for n in range(len(parts))):
            continue
        # Drawings beside the classes are more likely a document's.
        beside_classes = len(parts) == 2 and tops == train.keys() and _suffix(parts[-1]) != ".svg"
        if parts[:-1] not in readable and len(parts) > 1 and (parts[0] in tops or beside_classes):
            raise RecipeError(f"{path.joinpath(*parts)} is in a format that cannot be read: save it as PNG")
    causes = Counter(
        f"in {path / parts[0] if len(parts) > 1 else path}"
        if _is_picture(parts)
        else f"of type {Path(parts[-1]).suffix}"
        for parts in unused
    )
    return [f"Not used: {count:,} picture{'s' * (count > 1)} {cause}." for cause, count in causes.items()]
