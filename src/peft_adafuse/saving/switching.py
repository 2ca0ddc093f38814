"""Replaces several files of a folder in one step. Only the holder of the folder's lock calls this.

No file system renames several files at once. So each file first becomes a link through `switch/current`, which points
to the old files. One rename points that to the new files, and then each link gives way to the file that it shows. At
every moment, any program sees all of the old files or all of the new ones.

Files also move in one by one, with the configuration last: where there are none to replace, and on a file system
without links. `settle` completes either way after a stop.
"""

import errno
import os
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path

from peft.utils import CONFIG_NAME

SCRATCH = Path(".cache", "huggingface", "peft-adafuse")
"""In the folder that is saved to. The Hub's clients never upload `.cache/huggingface`."""
_SWITCH, _CLEARING, _MOVING = SCRATCH / "switch", SCRATCH / "clearing", SCRATCH / "moving"


def replace_files(folder: Path, staged: Path, stale: Collection[Path]) -> None:
    """Move the files of `staged` into `folder`, and take away the `stale` ones, which are relative to it."""
    new, switch = files_in(staged), folder / _SWITCH
    old = [name for name in (*new, *stale) if (folder / name).exists()]
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (staged / name).open("rb+") as written:
            os.fsync(written.fileno())
    try:
        if len({*new, *old}) == 1:
            os.replace(staged / new[0], folder / new[0])
            return
        (switch / "old").mkdir(parents=True)
        staged.rename(switch / "new")
        for name in old:
            (switch / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        if old and _can_link(folder):
            for name in old:
                _keep(folder / name, switch / "old" / name)
            for name in dict.fromkeys([*new, *old]):
                _link_file(folder, name)
            _link(switch / "current", "new", switch / "next")
        else:
            for name in old:
                (switch / "old" / name).touch()  # only the names matter
            switch.rename(folder / _CLEARING)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Leave plain files of one save, wherever `replace_files` stopped. A stop in here does no harm either."""
    switch, clearing, moving = folder / _SWITCH, folder / _CLEARING, folder / _MOVING
    if switch.exists():
        for name in {*files_in(switch / "old"), *files_in(switch / "new")}:
            if (file := folder / name).is_symlink() and os.readlink(file) == _through_current(folder, name):
                if file.exists():
                    os.replace(switch / "current" / name, file)
                else:  # only the other save has it
                    file.unlink()
        if (switch / "current").is_symlink():  # first, so that it never leads nowhere
            (switch / "current").unlink()
        shutil.rmtree(switch)
    if clearing.exists():
        for name in reversed(files_in(clearing / "old")):
            (folder / name).unlink(missing_ok=True)
        clearing.rename(moving)
    if moving.exists():
        left = files_in(moving / "new")
        if not any((folder / name).exists() for name in left):  # or another program has saved here since the stop
            for name in left:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(moving / "new" / name, folder / name)
        shutil.rmtree(moving)


def is_incomplete(folder: Path) -> bool:
    """Whether files are on their way in, one by one."""
    return os.path.exists(folder / _CLEARING) or os.path.exists(folder / _MOVING)


def is_empty(folder: Path) -> bool:
    """Whether `folder` has nothing but locks and scratch files."""
    own = [folder / path for path in (SCRATCH, *SCRATCH.parents)]
    return all(entry in own for place in own[1:] if place.is_dir() for entry in place.iterdir())


def files_in(folder: Path) -> list[Path]:
    """Relative to `folder`, with the configurations last."""
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(names, key=lambda name: (name.name == CONFIG_NAME, name))


def _keep(file: Path, kept: Path) -> None:
    try:
        os.link(file.resolve(), kept)
    except OSError:
        shutil.copy(file, kept)


def _can_link(folder: Path) -> bool:
    try:
        for _ in range(2):  # Windows may make a link to a folder, and yet not replace it
            _link(folder / _SWITCH / "current", "old", folder / _SWITCH / "next")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        warnings.warn(
            f"{folder} can't hold symbolic links ({error.strerror}), so its files are replaced one by one. If that is "
            "stopped, the folder has no adapter until peft-adafuse next loads it or saves to it.",
            stacklevel=1,
        )
        return False
    return True


def _link_file(folder: Path, name: Path) -> None:
    """The link is made where it already leads to a file, since `shutil.copytree` fails on one that leads nowhere."""
    draft, target = folder / _SWITCH / "drafts" / name, _through_current(folder, name)
    (stand_in := folder / _SWITCH / "drafts" / _SWITCH / "current" / name).parent.mkdir(parents=True, exist_ok=True)
    stand_in.touch()
    draft.parent.mkdir(parents=True, exist_ok=True)
    _link(folder / name, target, draft)


def _link(link: Path, target: str, draft: Path) -> None:
    os.symlink(target, draft)
    os.replace(draft, link)


def _through_current(folder: Path, name: Path) -> str:
    """Relative, so that it holds in a copy of the folder."""
    return os.path.relpath(folder.resolve() / _SWITCH / "current" / name, (folder / name).parent.resolve())
