"""What --source_model takes, and what is settled before any weights are fetched. The exporter's stages do not run."""

import functools
import hashlib
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ovms_py.errors import SetupError
from ovms_py.model_files.provenance import Check, read_provenance
from ovms_py.repository.export import plan, stages
from ovms_py.repository.export.conversion import Bounds, Stage
from ovms_py.repository.export.environment import releases
from ovms_py.repository.pull import build, resources
from ovms_py.repository.pull.sources import find_source
from scripts.support.mock_hub import READY, files_of

NAME = "acme/chat"


def pytorch(**config):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"} | config
    return {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights", "tokenizer.json": b"{}"}


def adapter(base):
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    return {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": b"changes"}


def saved(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def conversions(monkeypatch):
    """Each conversion that the exporter is asked for, with the files of its source and its adapter."""
    asked = []

    def export(name, conversion):
        asked.append((conversion, files_of(conversion.source), conversion.adapter and files_of(conversion.adapter)))
        saved(conversion.output, READY)
        return [Check("next tokens", "passed", "")]

    monkeypatch.setattr(build, "export", export)
    return asked


@pytest.mark.parametrize(
    ("written", "revision", "gguf"),
    [
        ("acme/chat/", None, None),
        ("acme/chat@refs/pr/2", "refs/pr/2", None),
        ("https://huggingface.co/acme/chat", None, None),
        ("https://huggingface.co/acme/chat.git", None, None),
        ("huggingface.co/acme/chat/?library=transformers#usage", None, None),
        ("hf.co/acme/chat", None, None),
        ("hf://acme/chat@v1", "v1", None),
        ("https://huggingface.co/acme/chat/tree/main", None, None),
        ("https://huggingface.co/acme/chat/discussions/4", None, None),
        ("https://huggingface.co/acme/chat/tree/refs%2Fpr%2F2", "refs/pr/2", None),
        ("https://huggingface.co/acme/chat/resolve/v1/q8/m.gguf?download=true", "v1", "q8/m.gguf"),
        ("https://mirror.example/hub/acme/chat", None, None),
    ],
)
def test_a_model_on_the_hub_is_named_in_many_ways(repository, monkeypatch, written, revision, gguf):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    source = find_source(written, repository)
    assert (source.name, source.revision, source.gguf_filename, source.folder) == (NAME, revision, gguf, None)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("https://example.org/acme/chat", "HF_ENDPOINT"),
        ("https://huggingface.co/datasets/acme/chat", "not the page of a model"),
        ("https://huggingface.co/%2E%2E/chat", "not a hub name"),
        ("https://[", "not a URL"),
        ("acme/chat@", "lacks a revision"),
        ("a/b/c", "not a hub name"),
        ("x" * 300 + " y", "not a hub name"),
        (__file__, "is a file"),
    ],
)
def test_what_names_no_model_is_refused(repository, written, said):
    with pytest.raises(SetupError, match=said):
        find_source(written, repository)


def test_a_relative_folder_wins_over_the_hub_unless_that_model_was_pulled(command, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = saved(tmp_path / NAME, pytorch())
    assert find_source(NAME, repository).folder == folder
    command("--pull", "--source_model", f"hf://{NAME}")
    assert find_source(NAME, repository).folder is None
    assert find_source(f"./{NAME}", repository).folder == folder


@pytest.mark.slow
def test_a_folder_is_converted_once_and_again_when_asked_as_it_was_before(command, repository, tmp_path, conversions):
    folder = saved(tmp_path / "my tune", pytorch() | {"optimizer.pt": b"large", "LICENSE": b"Mine."})
    before = files_of(folder)
    command("--pull", "--source_model", folder, "--weight-format", "int4", "--extra_quantization_params", "--sym")
    assert "optimizer.pt" not in conversions[0][1] and files_of(folder) == before
    assert (repository / "my tune/LICENSE").read_bytes() == b"Mine."
    assert "up to date" in command("--update_model", "--model_name", "my tune")

    (folder / "model.safetensors").write_bytes(b"trained further")
    assert "has changed since" in command("--pull", "--source_model", folder)
    assert "Updated" in command("--update_model", "--model_name", "my tune")
    (first, _, _), (second, source, _) = conversions
    assert second.arguments == first.arguments and source["model.safetensors"] == b"trained further"

    folder.rename(tmp_path / "archived")
    assert "already" in command("--pull", "--source_model", folder)


def as_an_older_record(stored, source):
    """Its revision was a digest of the source's sizes and dates."""
    written = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(source.iterdir())]
    record = json.loads((stored / "provenance.json").read_bytes())
    record.pop("stamp", None)
    record["revision"] = hashlib.sha256(ascii(written).encode()).hexdigest()[:12]
    (stored / "provenance.json").write_text(json.dumps(record))


@pytest.mark.parametrize("is_older", [False, True])
def test_an_update_sees_new_weights_of_the_same_size_and_date(command, repository, tmp_path, conversions, is_older):
    weights = saved(tmp_path / "tune", pytorch()) / "model.safetensors"
    command("--pull", "--source_model", weights.parent)
    if is_older:
        as_an_older_record(repository / "tune", weights.parent)
    assert "has changed" not in command("--pull", "--source_model", weights.parent)
    assert "up to date" in command("--update_model", "--model_name", "tune")

    before = weights.stat()
    weights.write_bytes(b"WEIGHTS")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Updated" in command("--update_model", "--model_name", "tune")
    assert conversions[1][1]["model.safetensors"] == b"WEIGHTS"


def test_only_an_update_reads_the_sources_weights(command, tmp_path, conversions, monkeypatch):
    folder = saved(tmp_path / "tune", pytorch())
    command("--pull", "--source_model", folder)
    os.utime(folder / "model.safetensors", (0, 0))
    assert "up to date" in command("--update_model", "--model_name", "tune")
    monkeypatch.delattr(hashlib, "file_digest")
    assert "has changed" not in command("--pull", "--source_model", folder)


def test_a_folder_with_no_record_is_converted_again_in_its_precision(hub, command, repository, conversions):
    hub.models[NAME] = pytorch()
    graph = b'<net><rt_info><weight_compression><mode value="int4_asym"/></weight_compression></rt_info></net>'
    saved(repository / NAME, READY | {"openvino_model.xml": graph})
    command("--pull", "--source_model", NAME, "--overwrite_models")
    assert conversions[0][0].weight_format == "int4"


def test_a_folder_never_takes_the_place_of_its_source_or_of_another_model(command, repository, tmp_path, conversions):
    inside = saved(repository / "tune", pytorch())
    command("--pull", "--source_model", inside, "--overwrite_models")
    assert files_of(inside) == pytorch()

    namesake = saved(tmp_path / "tune-ov", pytorch())
    with pytest.raises(SetupError, match="another --model_name"):
        command("--pull", "--source_model", namesake)
    command("--pull", "--source_model", namesake, "--model_name", "acme/second")
    with pytest.raises(SetupError, match="holds other models"):
        command("--pull", "--source_model", saved(tmp_path / "acme", pytorch()), "--overwrite_models")
    with pytest.raises(SetupError, match="cannot name a model"):
        command("--pull", "--source_model", namesake, "--model_name", "../out")
    assert command("--list_models") == "acme/second\ntune-ov\n"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tokenizer.json": None}, "has no tokenizer"),
        ({"config.json": None}, "no config.json"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"model.safetensors": None, "consolidated.safetensors": b""}, "Mistral's own format"),
        (
            {"model.safetensors": None, "model-1.safetensors": b""}
            | {"model.safetensors.index.json": b'{"weight_map": {"a": "model-2.safetensors"}}'},
            "lacks model-2.safetensors",
        ),
    ],
)
def test_an_incomplete_folder_is_refused_by_what_it_lacks(command, repository, tmp_path, changes, said):
    files = {name: data for name, data in (pytorch() | changes).items() if data is not None}
    with pytest.raises(SetupError, match=said):
        command("--pull", "--source_model", saved(tmp_path / "tune", files))
    assert not repository.exists()


def test_an_adapters_base_comes_from_the_hub_or_from_beside_it(hub, command, repository, tmp_path, conversions):
    hub.models |= {NAME: pytorch(), "acme/lora": adapter(NAME)}
    command("--pull", "--source_model", "acme/lora")
    assert conversions[0][1:] == (pytorch(), adapter(NAME))
    assert read_provenance(repository / "acme/lora").base == f"{NAME}@{hub.revision(NAME)}"

    saved(tmp_path / "runs/base", pytorch(vocab_size=7))
    command("--pull", "--source_model", saved(tmp_path / "runs/lora", adapter("./base")))
    assert conversions[1][1] == pytorch(vocab_size=7)


def test_an_adapter_from_the_hub_cannot_name_a_local_folder(hub, command, tmp_path):
    hub.models["acme/lora"] = adapter(saved(tmp_path / "private", pytorch()))
    with pytest.raises(SetupError, match="base_model_name_or_path"):
        command("--pull", "--source_model", "acme/lora")


@pytest.mark.parametrize(
    ("config", "size", "said"),
    [
        ({"model_type": "novel"}, 7, "no exporter for novel"),
        ({"model_type": "vit"}, 7, "not for text-generation-with-past"),
        ({"model_type": "chatglm", "auto_map": {"AutoConfig": "a.B"}}, 7, "--trust_remote_code"),
        ({}, 10**18, "EB are needed"),
        ({}, 1_000_000_000, "needs 1.1 GB of memory at the very least"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_its_weights_come(
    hub, command, repository, monkeypatch, config, size, said
):
    monkeypatch.setattr(resources, "_memory", lambda: (10**9, 10**9 + 1000))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))
    monkeypatch.setattr(releases, "provide", lambda name, bounds: None)
    hub.models[NAME], hub.claimed_sizes["model.safetensors"] = pytorch(**config), size
    with pytest.raises(SetupError, match=said):
        command("--pull", "--source_model", NAME)
    assert "model.safetensors" not in hub.downloads and not repository.exists()


def test_each_stage_gets_the_transformers_that_it_needs(hub, command, monkeypatch, conversions):
    monkeypatch.setattr(releases, "provide", lambda name, bounds: Path(f"{bounds.oldest} to {bounds.newest}"))
    monkeypatch.setitem(plan._OWN_BOUNDS, "lfm2", {Stage.REFERENCE: Bounds("9", "9")})
    hub.models[NAME] = pytorch(model_type="lfm2")
    command("--pull", "--source_model", NAME)
    own = stages.exporters()["lfm2"]["text-generation-with-past"]
    expected = {
        Stage.CONVERT: Path(f"{own.oldest} to {own.newest}"),
        Stage.REFERENCE: Path("9 to 9"),
        Stage.MERGE: Path("9 to 9"),
    }
    expected[Stage.CALIBRATE] = expected[Stage.REFERENCE]
    assert conversions[0][0].libraries == expected


def test_a_model_is_tried_with_a_warning_if_optimum_cannot_list_its_exporters(
    hub, command, tmp_path, monkeypatch, conversions
):
    saved(tmp_path / "broken/optimum", {"__init__.py": b"raise ImportError('it has moved')"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"), prepend=os.pathsep)
    monkeypatch.setattr(plan, "exporters", functools.cache(stages.exporters.__wrapped__))
    hub.models[NAME] = pytorch(model_type="novel")
    assert "ImportError: it has moved" in command("--pull", "--source_model", NAME)
    assert conversions[0][0].libraries == {}


def test_the_table_that_the_pull_gets_is_the_one_that_optimum_builds():
    import optimum.exporters.openvino.model_configs  # noqa: F401
    from optimum.exporters.tasks import TasksManager

    built = {
        model_type: {
            task: Bounds(made.func.MIN_TRANSFORMERS_VERSION, getattr(made.func, "MAX_TRANSFORMERS_VERSION", None))
            for task, made in backends["openvino"].items()
        }
        for model_type, backends in TasksManager._SUPPORTED_MODEL_TYPE.items()
        # Without what our own adapters may have registered in this process.
        if all(made.func.__module__.startswith("optimum.") for made in backends["openvino"].values())
    }
    assert len(built) > 100
    assert {model_type: stages.exporters().get(model_type) for model_type in built} == built
