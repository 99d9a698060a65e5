"""Names the tensors with which the engines of a generative model choose the next token.

The decoder chooses greedily:

| Tensor | Type and shape | Meaning |
|---|---|---|
| `suppressed` | bool [batch, vocabulary] | The tokens that may not be chosen |
| The output `next_token` | int64 [batch] | The best of the others |
| The output `next_position` | int64 [batch] | Where that token goes in the cache; it stops at the last place |

The sampler is a small engine of its own, so that greedy steps do not run its kernels. It reads the decoder's `logits`
and `suppressed`, and gives `next_token` too:

| Tensor | Type and shape | Meaning |
|---|---|---|
| `controls` | float32 [batch, 6] | The columns of `CONTROL_COLUMNS` |
| `seen`, and the output `next_seen` | bool [batch, vocabulary] | The tokens that the repetition penalty applies to |
"""

SUPPRESSED = "suppressed"
NEXT_TOKEN = "next_token"
NEXT_POSITION = "next_position"
CONTROLS = "controls"
SEEN = "seen"
NEXT_SEEN = "next_seen"
# A temperature of 0 takes the best token. The last two are random numbers, at least 0 and under 1.
CONTROL_COLUMNS = ("temperature", "top_k", "top_p", "repetition_penalty", "block_draw", "token_draw")
