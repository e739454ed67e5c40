"""The files that say how a vision-language model's images and prompts are prepared, as its authors published them.

optimum writes them only if it can load the model's processor, and says nothing when it cannot.
"""

import json
import shutil
from pathlib import Path

from ovms_py.model_files.text import read_json


def copy(source: Path, target: Path) -> None:
    for pattern in ("*processor_config.json", "chat_template.*"):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
    # transformers 5 nests it, where openvino-genai finds it only if the model also takes video.
    if nested := read_json(source / "processor_config.json").get("image_processor"):
        (target / "preprocessor_config.json").write_text(json.dumps(nested, indent=2), encoding="utf-8")
    # The processor's template, which knows images, must come before the tokenizer's.
    template = read_json(source / "chat_template.json").get("chat_template")
    if isinstance(template, str) and not (source / "chat_template.jinja").exists():
        (target / "chat_template.jinja").write_bytes(template.encode())
