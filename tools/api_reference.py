#!/usr/bin/env python3
"""Prints docs/api.md, from the package's signatures and docstrings."""

import enum
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import pagewarp
from pagewarp import _options, _spec

WIDTH = 100
INTRODUCTION = """\
# API reference

These are the public names of `pagewarp`. `help()` on any of them describes each argument, and its
topic's page gives the shapes, limits and errors. Each C++ header documents the same operations, and
`<pagewarp/pagewarp.h>` includes them all. `python tools/api_reference.py` prints this page.

| Module | Holds |
|---|---|
| [`pagewarp.torch`](pytorch.md) | The same calls as PyTorch custom ops |
| [`pagewarp.transformers`](transformers.md) | `attn_implementation="pagewarp"` |
| [`pagewarp.distributed`](distributed.md) | Context-parallel attention |
| [`pagewarp.flashinfer`, `pagewarp.deep_gemm`](flashinfer.md) | Those libraries' calls |
| `pagewarp.vllm` | vLLM's [products](gemm.md#vllms-calls) and [routers](moe.md#adapters) |
"""


class Topic(NamedTuple):
    title: str
    page: str
    headers: str
    modules: str


TOPICS = (
    Topic("Attention", "attention", "attention", "_attention"),
    Topic(
        "Attention options",
        "attention-options",
        "attention_options attention_variant",
        "_options _variant",
    ),
    Topic("Cascades and merging", "cascade", "cascade merge", "_cascade _merge"),
    Topic("MLA", "mla", "mla", "_mla _mla_cache"),
    Topic("The indexer", "indexer", "indexer", "_indexer"),
    Topic("Top-k", "top-k", "top_k", "_top_k"),
    Topic(
        "Writing the cache",
        "kv-cache",
        "kv_cache mla indexer",
        "_kv_cache _append_mla _append_indexer",
    ),
    Topic("Sampling", "sampling", "sampling", "_sampling"),
    Topic("Layers", "layers", "layers", "_layers"),
    Topic("RoPE", "rope", "rope", "_rope"),
    Topic("Quantised products", "gemm", "gemm", "_gemm"),
    Topic("Packed weights", "packed-weights", "packed", "_packed _sparse"),
    Topic("Mixtures of experts", "moe", "moe", "_moe"),
)
# What `**spec` and `**options` stand for, by the topic that introduces them.
KEYWORD_GROUPS = {
    "Attention": ("spec", _spec.Spec),
    "Attention options": ("options", _options.Options),
}


def call_text(name: str, function: Any) -> str:
    """A signature without its types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def entry(text: str, documented: Any, indent: str = "") -> str:
    summary = " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())
    if not summary:
        raise ValueError(f"{text} has no docstring")

    def wrap(words: str, first: str) -> str:
        return textwrap.fill(
            words,
            WIDTH,
            initial_indent=indent + first,
            subsequent_indent=indent + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )

    return f"{wrap(f'`{text}`', '- ')}\\\n{wrap(summary, '  ')}"


def entries(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, enum.EnumMeta):
        yield entry(f"{name}: {', '.join(value.__members__)}", value)
        return
    yield entry(call_text(name, value), value)
    if inspect.isclass(value):
        for member_name, member in vars(value).items():
            if member_name.startswith("_"):
                continue
            if inspect.isfunction(member):
                yield entry(call_text(member_name, member), member, "  ")
            elif isinstance(member, property):
                yield entry(member_name, member, "  ")


def section(topic: Topic, names: list[str]) -> str:
    headers = ", ".join(f"[`{h}.h`](../include/pagewarp/{h}.h)" for h in topic.headers.split())
    lines = [f"## {topic.title}", "", f"[Manual]({topic.page}.md). C++: {headers}.", ""]
    if topic.title in KEYWORD_GROUPS:
        group, keywords = KEYWORD_GROUPS[topic.title]
        listed = ", ".join(f"`{keyword}`" for keyword in keywords.__annotations__)
        lines += [textwrap.fill(f"`**{group}` stands for {listed}.", WIDTH), ""]
    lines += [line for name in names for line in entries(name, getattr(pagewarp, name))]
    return "\n".join(lines) + "\n"


def main() -> None:
    by_module = {f"pagewarp.{name}": topic for topic in TOPICS for name in topic.modules.split()}
    names: dict[Topic, list[str]] = {topic: [] for topic in TOPICS}
    for name in pagewarp.__all__:
        if not name.startswith("_"):
            names[by_module[getattr(pagewarp, name).__module__]].append(name)
    print("\n".join([INTRODUCTION, *(section(*item) for item in names.items())]), end="")


if __name__ == "__main__":
    main()
