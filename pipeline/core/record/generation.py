"""Describes the fixed-cache graphs of a generative model, so that a loop can run them without reading them.

One decoder serves the prompt and the steps. A call gives each row up to `chunk_size` tokens, padded on the right:

| Tensor | Type and shape | Meaning |
|---|---|---|
| `input_ids` | int64 [batch, tokens] | The tokens. Padding may be any valid id |
| `position` | int64 [batch] | Where in the cache the row's first token goes. `position + tokens <= max_length` |
| `last_index` | int64 [batch] | The index in `input_ids` of the row's last real token; 0 in a step |
| Each cache | float [batch, heads, max_length, width] | Written in place: its output is the same memory |
| Each of `encoder_outputs` | As the encoder gives it | Constant during a generation |
| The output `logits` | float [batch, vocabulary] | The scores of the token after `last_index` |

A token attends to the cache up to its own position, so what padding wrote is never read, and a cache needs no clearing
between generations. It must hold finite numbers, so it starts as zeros. Feeding tokens again at the same positions
changes nothing. Take the float types from the engine, since they follow its precision.
"""

from __future__ import annotations

from msgspec import Struct

INPUT_IDS = "input_ids"
POSITION = "position"
LAST_INDEX = "last_index"
LOGITS = "logits"
BATCH_AXIS = "batch"
TOKENS_AXIS = "tokens"
ENCODER_AXIS = "encoder_length"


class CacheTensor(Struct, frozen=True):
    """Names the input and the output of one layer's keys or values, which share their memory."""

    input: str
    output: str
    heads: int
    width: int


class GenerationLayout(Struct, frozen=True, omit_defaults=True):
    """Holds the sizes and the tensor names of a fixed-cache decoder and its encoder."""

    max_length: int
    vocabulary_size: int
    caches: tuple[CacheTensor, ...]
    chunk_size: int  # tokens in one call for a prompt; at most max_length
    max_batch: int = 1
    encoder_outputs: tuple[str, ...] = ()  # each is a decoder input of the same name; empty with no encoder
    encoder_lengths: tuple[int, ...] = ()  # a text encoder's input is padded on the right to one of these; ascending
