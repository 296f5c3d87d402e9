"""Whole models from the Hugging Face hub, with a photograph or padded text for inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from optimize_cases import Case
from optimize_peers import THREADS
from PIL import Image, ImageOps
from torch import nn

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_LENGTH = 128
_TEXTS = [
    "The ferry leaves the north pier at a quarter past seven, unless the wind is above thirty"
    " knots, in which case passengers are taken round the bay by bus. Bicycles travel free, but"
    " cars must be booked a day ahead, and lorries a week. In winter the café on the upper deck"
    " stays closed, so most people bring a flask. The crossing takes fifty minutes, and on clear"
    " mornings you can see the lighthouse, the old cannery and the seals on the sandbank before"
    " the harbour wall comes into view.",
    "Can I take my bicycle on the first boat tomorrow, and do I have to book a place for it?",
]


class _Wrapped(nn.Module):
    """A model that takes its inputs in order, and returns what `pick` takes of its result."""

    def __init__(self, model: nn.Module, names: list[str], pick: str) -> None:
        super().__init__()
        self.model, self.names, self.pick = model, names, pick
        self.eval().requires_grad_(False)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[self.pick]


class _Decoder(nn.Module):
    """The logits of the next token, and the keys and values of each layer with the new ones."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        self.eval().requires_grad_(False)

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=False):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        given = {"attention_mask": mask, "position_ids": positions, "cache": cache}
        logits = self.model(ids, logits_to_keep=1, **given).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _case(name: str, model: nn.Module, inputs: Any, pick: str, **more: Any) -> Case:
    return Case(name, _Wrapped(model, list(inputs), pick), inputs, THREADS, **more)


def _photograph() -> dict[str, torch.Tensor]:
    image = ImageOps.fit(Image.open(cbook.get_sample_data("grace_hopper.jpg")), (224, 224))
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return {"pixel_values": torch.tensor(pixels).float().permute(2, 0, 1)[None].contiguous()}


def _tokens(repository: str, *names: str) -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokens = tokenizer(_TEXTS, padding="max_length", max_length=_LENGTH, truncation=True)
    return {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask", *names)}


def _resnet(name: str) -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return _case(name, model, _photograph(), "logits")


def _dinov2(name: str) -> Case:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return _case(name, model, _photograph(), "last_hidden_state")


def _encoder(kind: str, repository: str, name: str) -> Case:
    model = getattr(transformers, kind).from_pretrained(repository)
    return _case(name, model, _tokens(repository), "last_hidden_state")


def _minilm(file: str, precision: str, name: str) -> Case:
    """PyTorch gets the weights from which the published ONNX files were made."""
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False)
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))
    dims = {"batch_size": len(_TEXTS), "sequence_length": _LENGTH}
    more = {"published": path, "dims": dims, "precision": precision}
    return _case(name, model, _tokens(repository, "token_type_ids"), "last_hidden_state", **more)


def _gpt2(is_step: bool, name: str) -> Case:
    """One prompt, padded on the left. The step is its last token, after a cache of the others."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    tokens = tokenizer(_TEXTS[:1], padding="max_length", max_length=_LENGTH, return_tensors="pt")
    model, ids, mask = _Decoder(), tokens["input_ids"], tokens["attention_mask"]
    positions, past = (mask.cumsum(1) - 1).clamp(min=0), []
    if is_step:
        _, *past = model(ids[:, :-1], mask[:, :-1], positions[:, :-1])
        ids, positions = ids[:, -1:].clone(), positions[:, -1:].clone()
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    inputs |= {f"past_{index}": x.contiguous() for index, x in enumerate(past)}
    return Case(name, model, inputs, THREADS)


def _whisper(name: str) -> Case:
    """Five seconds of a rising tone with overtones, which the model's own extractor pads to 30."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    seconds = np.arange(5 * 16000) / 16000
    sound = sum(np.sin(2 * np.pi * n * (110 + 10 * seconds) * seconds) / n for n in range(1, 20))
    features = extractor(sound / 4, sampling_rate=16000, return_tensors="pt")["input_features"]
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return _case(name, model, {"input_features": features}, "last_hidden_state")


def _configured(kind: str, name: str, **settings: Any) -> Case:
    """Random weights, with the photograph's statistics in the norms, so that no signal dies out."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_labels=1000, **settings)
    model, inputs = transformers.AutoModelForImageClassification.from_config(config), _photograph()
    if kind == "efficientnet":  # OpenVINO refuses its window, which is larger than the image.
        model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    for layer in model.eval().modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.reset_parameters()
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    with torch.no_grad():
        model(**inputs)
    return _case(name, model, inputs, "logits")


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}

MODELS: dict[str, Callable[[str], Case]] = {
    "resnet50": _resnet,
    "dinov2-small": _dinov2,
    "distilbert": functools.partial(_encoder, "AutoModel", "distilbert/distilbert-base-uncased"),
    "distilgpt2-prompt": functools.partial(_gpt2, False),
    "distilgpt2-step": functools.partial(_gpt2, True),
    "t5-small-encoder": functools.partial(_encoder, "T5EncoderModel", "google-t5/t5-small"),
    "whisper-tiny-encoder": _whisper,
    "minilm": functools.partial(_minilm, "model", "float32"),
    "minilm-int8": functools.partial(_minilm, "model_quantized", "dynamic int8"),
    "convnext-tiny": functools.partial(_configured, "convnext", layer_scale_init_value=0.5),
    "efficientnet-b0": functools.partial(_configured, "efficientnet", **_B0),
}
