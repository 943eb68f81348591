"""From a block's logits to tokens: samplers, processors, grammars and acceptance."""
