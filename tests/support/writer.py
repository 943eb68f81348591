"""A logits processor that makes any model write a script."""

import mlx.core as mx

LEAD = 40.0


class Writer:
    """Where the reasoning is closed for it, it goes on with its answer, as a model would."""

    def __init__(self, tokenizer, text, prompt_length):
        self.reply = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        self._start = prompt_length
        added = tokenizer.get_added_vocab()
        self._closings = [added[name] for name in ("</think>", "<|start|>") if name in added]

    def __call__(self, tokens, logits):
        written, script = tokens[self._start :].tolist(), self.reply
        if written != script[: len(written)]:
            written, script = self._after_closing(written), self._after_closing(script)
        wanted = script[min(len(written), len(script) - 1)]
        return mx.where(mx.arange(logits.shape[-1]) == wanted, LEAD, mx.zeros_like(logits))

    def _after_closing(self, tokens):
        places = [place for place, token in enumerate(tokens) if token in self._closings]
        return tokens[places[-1] + 1 :] if places else tokens
