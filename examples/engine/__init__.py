"""A small continuous-batching engine on pagewarp. It is these five modules, in reading order:

cache       the paged keys and values
scheduler   which tokens of which requests go into a step
batch       those tokens as tensors
model       the forward pass
runner      steps, their CUDA graphs, and the loop

The rest serve the command, and can be skipped:

config      what a model is, and which models are refused
checkpoint  its files, from a folder or the Hugging Face hub
linear      products with 16-bit, FP8 and 4-bit weights
text        prompts in, and streamed text out
benchmark   the time of a decode step, which `reference` checks
"""


class EngineError(Exception):
    """The engine cannot do what was asked. The message tells the user why."""
