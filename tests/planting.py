"""Files of a user's, planted in a folder that instep works in, and the check that none was lost."""

import os
import random
from pathlib import Path

USED_NAMES = (
    *("samples.jsonl", "reference.safetensors", "adapter/config.json", "model-average/model.safetensors"),
    *("model-earlier/notes.md", "adapter-average/README.md", "exports/step-1/config.json", "profile/rank-0.json"),
    *("tensorboard/events.out.tfevents.1.mine", "wandb/mine", ".lock", ".shared-notes", ".instep/mine.json"),
    *("checkpoints/step-000900/state.json", "checkpoints/step-000001.damaged/state.json"),
)
"""Names that only some runs use. All others are found by looking at the folder."""


class Planted:
    """Each file has contents of its own, so it can be found even where instep had to give it another name."""

    def __init__(self, folder, seed):
        self.folder, self.random = Path(folder), random.Random(seed)
        self.in_place, self.anywhere = {}, {}

    def beside_everything(self):
        """A file in every folder, under every hidden name of an unfinished write, and under every name still free."""
        for path in sorted(self.folder.rglob("*")):
            if path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
                self._write(path / f"mine-{self.random.randrange(10**6)}.txt", self.in_place)
            if ".instep" not in path.parts and not path.name.startswith((".", "mine")):
                hidden = path.with_name(f".{path.name}.{self.random.choice(['partial', 'replaced', 'removed'])}")
                if not os.path.lexists(hidden):
                    self._write(hidden / "mine.txt" if path.is_dir() else hidden, self.in_place)
        for name in USED_NAMES:
            if not os.path.lexists(self.folder / name):
                self._write(self.folder / name, self.anywhere)

    def over(self, *names):
        for name in names:
            self._write(self.folder / name, self.anywhere)

    def over_some(self, share):
        """Edit or replace that share of the files that instep wrote."""
        known = {*self.in_place.values(), *self.anywhere.values()}
        for path in sorted(self.folder.rglob("*")):
            is_insteps = path.is_file() and ".instep" not in path.parts and path.read_bytes() not in known
            if is_insteps and self.random.random() < share:
                self._write(path, self.anywhere, self.random.choice([b"", path.read_bytes()]))

    def lost(self):
        present = {path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        moved = [path for path, text in self.in_place.items() if not path.is_file() or path.read_bytes() != text]
        return moved + [path for (path, _), text in self.anywhere.items() if text not in present]

    def _write(self, path, kept, start=b""):
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = start + f"mine {self.random.getrandbits(64)}\n".encode()
        path.write_bytes(contents)
        kept[path if kept is self.in_place else (path, contents)] = contents
