"""Embedders' folders that both the server and sentence-transformers can load."""

import json
import shutil

from tests.support.miniatures import miniature, miniature_source

WIDTH = 64  # of a miniature's hidden states
TEXTS = ["On sofas.", "On Sundays, KITTENS like warm places to nap, such as a window sill in the sun.", "Rates rose."]


def linked(folder, *originals):
    """Of files with one name, the first counts. Only small ones are copied, so only those may be changed."""
    folder.mkdir(parents=True)
    for file in (file for original in originals for file in original.glob("[!.]*") if file.is_file()):
        if not (copy := folder / file.name).exists() and file.name not in ("graph.pbtxt", "provenance.json"):
            copy.symlink_to(file) if file.suffix in (".bin", ".safetensors") else shutil.copyfile(file, copy)
    return folder


def causal_embedder(folder):
    return linked(folder, miniature("qwen3-embedder"), miniature_source("qwen3-embedder"))


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, pooling, *layers, pooling_folder="1_Pooling", safetensors=True, **settings):
    """`pooling` is a config's keys, `layers` are modules of sentence-transformers, and `settings` its own."""
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    write_json(folder / pooling_folder / "config.json", {"word_embedding_dimension": width} | pooling)
    entries = [
        ("", "sentence_transformers.models.Transformer"),
        (pooling_folder, "sentence_transformers.models.Pooling"),
    ]
    for index, layer in enumerate(layers, 2):
        (place := folder / f"{index}_{type(layer).__name__}").mkdir()
        layer.save(str(place), safe_serialization=safetensors)
        entries.append((place.name, f"{type(layer).__module__}.{type(layer).__name__}"))
    listed = [{"idx": at, "name": str(at), "path": path, "type": kind} for at, (path, kind) in enumerate(entries)]
    write_json(folder / "modules.json", listed)
    own = {key: settings.pop(key) for key in ("max_seq_length", "do_lower_case") if key in settings}
    write_json(folder / "sentence_bert_config.json", own)
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def dense(inputs=WIDTH, outputs=24, activation="Tanh", **options):
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense

    torch.manual_seed(0)
    return Dense(inputs, outputs, activation_function=getattr(torch.nn, activation)(), **options)


def reference_vectors(folder, texts=TEXTS, normalize=True):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, batch_size=1, normalize_embeddings=normalize, show_progress_bar=False)
