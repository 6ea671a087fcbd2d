"""Reads the options of a request that change the engine's work, under each engine's names for them."""

from epp.apis.prompts import Body, add_media
from epp.core.types import Request

_MAX_TEXT_CHARS = 512 << 10
"""A longer model name, salt or id is ignored."""
_MAX_CHOICES = 16_384

_OUTPUT_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
_CHOICES = ("n", "best_of", "beam_width", "n_cmpl", "num_return_sequences")
_NESTED = ("sampling_params", "parameters")
_MEDIA = ("image_data", "audio_data", "video_data", "images", "prompt_embeds")
_UNUSUAL = frozenset({*_CHOICES, *_NESTED, *_MEDIA, "cache_salt", "extra_key", "lora_path", "lora_request"})


def read_options(request: Request, body: Body) -> None:
    """Call it after the prompts have been read."""
    request.stream = body.get("stream") is True
    options = body if _UNUSUAL.isdisjoint(body) else _read_unusual(request, body)
    for name in _OUTPUT_CAPS:
        if name in options and (cap := _count(options[name])):
            request.max_tokens = cap
            break


def text_of(value: object) -> str:
    """The value if it is a string of a usable length, with lone surrogates replaced so that it can be encoded."""
    if not isinstance(value, str) or len(value) > _MAX_TEXT_CHARS:
        return ""
    return value if value.isascii() else value.encode("utf-8", "replace").decode()


def _read_unusual(request: Request, body: Body) -> Body:
    """Reads what most requests lack. Returns the object that holds the sampling options."""
    request.cache_salt = text_of(body.get("cache_salt") or body.get("extra_key"))
    # SGLang names an adapter in `lora_path`, and TensorRT-LLM in `lora_request`.
    lora = body.get("lora_request")
    request.adapter = text_of(
        lora.get("lora_name") if isinstance(lora, dict) else _one(body.get("lora_path"))
    )
    options = body
    for name in _NESTED:
        if isinstance(nested := _one(body.get(name)), dict):
            # Triton takes some options beside `parameters`.
            options = {key: body[key] for key in (*_OUTPUT_CAPS, *_CHOICES) if key in body} | nested
            break
    if request.has_output:
        counts = [_count(options[name]) for name in _CHOICES if name in options]
        request.choices = min(max([1, *counts]), _MAX_CHOICES)
    if request.fills_cache and (media := [body[name] for name in _MEDIA if body.get(name)]):
        add_media(request, media)
    return options


def _one(value: object) -> object:
    """SGLang takes a list for a batch, with one entry for each prompt. The first stands for them all."""
    return value[0] if isinstance(value, list) and value else value


def _count(value: object) -> int:
    """A positive whole number, or 0. Engines also take `"4"` and `4.0`, and a form has only text."""
    if type(value) is not int:
        digits = str(value).removesuffix(".0") if isinstance(value, str | float) else ""
        value = int(digits) if len(digits) <= 10 and digits.isdecimal() else 0
    return value if 0 < value < 1 << 31 else 0
