"""The sizes of public models, and what tensor parallelism leaves of them on one GPU."""

from typing import NamedTuple

_RANKS = (1, 2, 4, 8)


class Model(NamedTuple):
    name: str
    query_heads: int
    kv_heads: int
    head_dim: int
    width: int
    inner_width: int
    vocabulary: int

    def shards(self) -> list["Model"]:
        """Where there are fewer KV heads than GPUs, each GPU has a copy of one."""
        return [
            self._replace(
                name=f"{self.name}-tp{ranks}",
                query_heads=self.query_heads // ranks,
                kv_heads=max(self.kv_heads // ranks, 1),
                inner_width=self.inner_width // ranks,
            )
            for ranks in _RANKS
            if self.query_heads % ranks == self.inner_width % ranks == 0
            and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)
        ]

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The channels and the depth of each product of a layer."""
        return {
            "qkv": ((self.query_heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "out": (self.width, self.query_heads * self.head_dim),
            "up": (2 * self.inner_width, self.width),
            "down": (self.width, self.inner_width),
        }


class Mixture(NamedTuple):
    name: str
    experts: int
    picks: int
    width: int
    inner_width: int

    def shards(self) -> list["Mixture"]:
        return [
            self._replace(name=f"{self.name}-tp{ranks}", inner_width=self.inner_width // ranks)
            for ranks in _RANKS
        ]


MODELS = (
    Model("llama2-7b", 32, 32, 128, 4096, 11008, 32000),
    Model("llama3-1b", 32, 8, 64, 2048, 8192, 128256),
    Model("llama3-3b", 24, 8, 128, 3072, 8192, 128256),
    Model("llama3-8b", 32, 8, 128, 4096, 14336, 128256),
    Model("llama3-70b", 64, 8, 128, 8192, 28672, 128256),
    Model("llama3-405b", 128, 8, 128, 16384, 53248, 128256),
    Model("qwen2.5-0.5b", 14, 2, 64, 896, 4864, 151936),
    Model("qwen2.5-7b", 28, 4, 128, 3584, 18944, 152064),
    Model("qwen2.5-32b", 40, 8, 128, 5120, 27648, 152064),
    Model("gemma2-9b", 16, 8, 256, 3584, 14336, 256000),
    Model("gemma3-27b", 32, 16, 128, 5376, 21504, 262208),
    Model("phi3-mini", 32, 32, 96, 3072, 8192, 32064),
    Model("glm4-9b", 32, 2, 128, 4096, 13696, 151552),
    Model("falcon-7b", 71, 1, 64, 4544, 18176, 65024),
    Model("gpt2-xl", 25, 25, 64, 1600, 6400, 50257),
)

MIXTURES = (
    Mixture("mixtral-8x7b", 8, 2, 4096, 14336),
    Mixture("olmoe", 64, 8, 2048, 1024),
    Mixture("deepseek-v2-lite", 64, 6, 2048, 1408),
    Mixture("deepseek-v3", 256, 8, 7168, 2048),
    Mixture("qwen3-30b", 128, 8, 2048, 768),
    Mixture("qwen3-235b", 128, 8, 4096, 1536),
    Mixture("qwen3-next", 512, 10, 2048, 512),
    Mixture("gpt-oss-20b", 32, 4, 2880, 2880),
)

LATENT_HEADS = (8, 16, 32, 64, 128)  # DeepSeek V3's 128 and Kimi K2's 64, on 1 to 8 GPUs.
