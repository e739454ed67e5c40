"""Loads a PyTorch folder and saves it in its place, as a trainer does: `python -m ... FOLDER`.

It is a process of its own because each release of transformers saves in its own way.
"""

import shutil
import sys
from pathlib import Path

import transformers


def resave(folder: Path) -> None:
    saved = folder.with_name(f"{folder.name}-saved")
    transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False).save_pretrained(saved)
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(saved)
    shutil.copyfile(folder / "replies.json", saved / "replies.json")
    shutil.rmtree(folder)
    saved.rename(folder)


if __name__ == "__main__":
    resave(Path(sys.argv[1]))
