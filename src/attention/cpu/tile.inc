// Gathers a tile of keys and values from the cache.

/// A set of a tile's keys, with the first in the lowest bit.
using KeySet = u64;

constexpr int kTileKeys = 64;
constexpr int kKeyStep = 8;  // The products take up to this many keys at once.
constexpr int kPrefetchKeys = 8;

/// The places in the tile that cover a set that is not empty. The first is a multiple of kKeyStep.
inline KeyRange span_of(KeySet keys) {
  return {std::countr_zero(keys) / kKeyStep * kKeyStep, kTileKeys - std::countl_zero(keys)};
}

struct KvTile {
  int first;  ///< The request's key at place 0.
  alignas(64) float keys[kTileKeys * kMaxHeadDim];
  alignas(64) float values[kTileKeys * kMaxHeadDim];
};

struct KvPlace {
  int page;
  int slot;
  bool in_cache;
};

inline KvPlace find_key(const Problem& problem, const Request& request, int key) {
  const bool paged = request.pages != nullptr;
  const int page = paged ? request.pages[key / problem.page_slots] : 0;
  const int slot = paged ? key % problem.page_slots : request.kv_start + key;
  return {page, slot, page >= 0 && page < problem.cache_pages};
}

/// Rows of one head lie far apart, where the hardware's prefetcher does not follow.
[[gnu::always_inline]] inline void prefetch_key(const Problem& problem, const Task& task, int key) {
  const auto [page, slot, in_cache] = find_key(problem, task.request, key);
  if (!in_cache) return;
  const int bytes = element_bytes(task.formats.kv);
  for (int offset = 0; offset < bytes * task.formats.head_dim; offset += 64) {
    __builtin_prefetch(problem.k.row(page, slot, task.kv_head) + offset);
  }
  for (int offset = 0; offset < bytes * task.formats.value_dim; offset += 64) {
    __builtin_prefetch(problem.v.row(page, slot, task.kv_head) + offset);
  }
}

/// Reads the slots and scales of the `wanted` keys alone, so what others hold cannot matter. The
/// gaps become zeros. Returns faults.
inline u32 load_tile(const Problem& problem, const Task& task, KeySet wanted, KvTile& tile) {
  const RowFormats& formats = task.formats;
  const int head = task.kv_head;
  const KeyRange span = span_of(wanted);
  u32 faults = 0;
  for (int i = span.begin; i < round_up(span.end, kKeyStep); ++i) {
    const int key = tile.first + i;
    if (key + kPrefetchKeys < task.request.kv_len) prefetch_key(problem, task, key + kPrefetchKeys);
    float* key_row = &tile.keys[i * formats.head_dim];
    float* value_row = &tile.values[i * formats.value_dim];
    const bool is_wanted = ((wanted >> i) & 1) != 0;
    const auto [page, slot, in_cache] =
        is_wanted ? find_key(problem, task.request, key) : KvPlace{};
    if (!in_cache) {
      if (is_wanted) faults |= kBadPageId;
      std::fill_n(key_row, formats.head_dim, 0.0F);
      std::fill_n(value_row, formats.value_dim, 0.0F);
      continue;
    }
    read_row(formats.kv, problem.k.row(page, slot, head), formats.head_dim,
             problem.k_scale.of(page, slot, head, kLoad), key_row);
    read_row(formats.kv, problem.v.row(page, slot, head), formats.value_dim,
             problem.v_scale.of(page, slot, head, kLoad), value_row);
    if ((problem.features & kRope) != 0) rotate_row(problem.rope, key, formats.head_dim, key_row);
  }
  return faults;
}
