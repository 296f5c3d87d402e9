"""Models that nobody here wrote. Run `pip install --no-deps timm`, then `pytest -m download`."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
from real_relay import require_relay

import relay_gym

pytestmark = pytest.mark.download


def image(seed):
    return torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(seed))


def timm_resnet():
    # timm imports torchvision for its data loaders, and the model uses none of it.
    parts = ["ops.misc", "datasets", "transforms", "transforms.functional"]
    absent = {f"torchvision.{part}": mock.MagicMock() for part in parts}
    absent["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    with pytest.MonkeyPatch.context() as patch:
        for name, module in {"torchvision": mock.MagicMock(), **absent}.items():
            patch.setitem(sys.modules, name, module)
        import timm
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    return model, {"x": image(0)}, {"x": image(1)}


def distilbert():
    import transformers

    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(text):
        tokens = tokenizer(text, padding="max_length", max_length=12, return_tensors="pt")
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}

    # The example has no padding and the other input has some, so the mask must not be frozen.
    example = encode("one two three four five six seven eight nine ten")
    return transformers.AutoModel.from_pretrained(name).eval(), example, encode("a short one")


@pytest.fixture(scope="module", params=[timm_resnet, distilbert])
def traced(request):
    model, example, other = request.param()
    with torch.no_grad():
        wanted = model(**other)
    wanted = getattr(wanted, "last_hidden_state", wanted).numpy()
    return relay_gym.trace(model, **example), {k: v.numpy() for k, v in other.items()}, wanted


@pytest.mark.parametrize("backend", ["reference", "relax", "relay"])
def test_a_downloaded_model_gives_pytorchs_output(traced, backend):
    graph, inputs, wanted = traced
    if backend == "relay":
        require_relay()
    if backend == "reference":
        (got,) = relay_gym.evaluate(graph, inputs)
    else:
        (got,) = relay_gym.run(graph, inputs, backend)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
