import copy
import shutil

import pytest
import timm
import torch

import edgeadapt
from edgeadapt_runtime.backends.tensorrt_builder import import_tensorrt
from edgeadapt_runtime.tools import frame_latency
from runtime_fixtures import CLASSES
from support.datasets import write_class_directories
from support.models import run_fit, train_small_model


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(frame_latency, "QUICK_TIMING_SECONDS", 0)  # Every fit times its model.
        yield


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_tensorrt_import():
    """Keep a fake TensorRT that an earlier test installed out of this one."""
    import_tensorrt.cache_clear()


@pytest.fixture(scope="session")
def source_model():
    return train_small_model()


@pytest.fixture
def model_with_shifted_statistics(source_model):
    """`source_model` with the BatchNorm statistics of another domain."""
    model = copy.deepcopy(source_model)
    for layer in model:
        if isinstance(layer, torch.nn.BatchNorm2d):
            sigma = (layer.running_var + layer.eps).sqrt()
            layer.running_mean += 1.5 * sigma * torch.randn(layer.num_features)
    return model


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The directory of an untrained ViT, whose features are enough to separate colors."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("teacher")
    model = timm.create_model("test_vit", num_classes=0)
    timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    return directory


@pytest.fixture(scope="session")
def support_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("shots"), dict.fromkeys(CLASSES, 5))


@pytest.fixture(scope="session")
def exported_bundle(tmp_path_factory, source_model, support_directory):
    """A bundle with fp32 and int8 variants. Tests must not modify it."""
    out = tmp_path_factory.mktemp("exported") / "adapted"
    run_fit(support_directory, source_model, out)
    edgeadapt.export(out, precision="int8")
    return out


@pytest.fixture
def bundle(exported_bundle, tmp_path):
    """A writable copy of `exported_bundle`."""
    return shutil.copytree(exported_bundle, tmp_path / "adapted")


@pytest.fixture
def custom_model_args(tmp_path, source_model):
    """The command-line arguments that load `source_model` from a Python file and a checkpoint."""
    torch.save(source_model.state_dict(), tmp_path / "lab.pt")
    (tmp_path / "lab.py").write_text(
        "from support.models import create_small_model\nprint('building')\n"
    )
    model = f"{tmp_path / 'lab.py'}:create_small_model"
    return ["--model", model, "--weights", tmp_path / "lab.pt", "--size", 32]
