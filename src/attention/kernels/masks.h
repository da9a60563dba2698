// The one definition of what each kind of mask hides. Every kernel and the CPU use it.
//
// `load(pointer)` reads one value. `kinds` is the run's features, a constant in a kernel.
#pragma once

#include "attention/kernels/batch.h"
#include "attention/kernels/features.h"
#include "attention/kernels/visibility.h"
#include "device/types.h"

namespace pagewarp::attn {

/// The lowest `count` bits, for any count.
constexpr u32 low_bits(int count) { return count >= 32 ? ~0U : (1U << greater(count, 0)) - 1; }

/// Flags that take a byte each, or a bit each with the lowest first.
struct Flags {
  const u8* data;
  bool packed;

  /// Flags [first, first + count) as bits, for a count of at most 32. It reads no others' bytes.
  template <class Load>
  [[nodiscard]] constexpr u32 read(i64 first, int count, Load load) const {
    if (count <= 0) return 0;
    if (!packed) {
      u32 bits = 0;
      for (int i = 0; i < count; ++i) bits |= (load(data + first + i) != 0 ? 1U : 0U) << i;
      return bits;
    }
    const int skipped = static_cast<int>(first & 7);
    u64 bits = 0;
    for (int i = 0; i < 5; ++i) {
      if (8 * i < skipped + count) bits |= u64{load(data + (first >> 3) + i)} << (8 * i);
    }
    return static_cast<u32>(bits >> skipped) & low_bits(count);
  }
};

struct CustomMaskTensors {
  Flags flags;
  i64 bytes;
  const void* indptr;  ///< Null for a single request.
  bool wide_indptr;    ///< Whether it is int64.

  template <class Load>
  [[nodiscard]] constexpr i64 offset(int index, Load load) const {
    if (indptr == nullptr) return index == 0 ? 0 : bytes;
    return wide_indptr ? load(static_cast<const i64*>(indptr) + index)
                       : load(static_cast<const int*>(indptr) + index);
  }

  template <class Load>
  [[nodiscard]] constexpr bool fits(const Request& request, int index, Load load) const {
    const i64 begin = offset(index, load);
    const i64 end = offset(index + 1, load);
    const i64 entries = i64{request.query_len} * request.kv_len;
    return begin >= 0 && begin <= end && end <= bytes &&
           end - begin >= (flags.packed ? ceil_div<i64>(entries, 8) : entries);
  }

  template <class Load>
  [[nodiscard]] constexpr u32 bits(const Request& request, int index, int token, int first_key,
                                   Load load) const {
    const Flags mine{flags.data + offset(index, load), flags.packed};
    return mine.read((i64{token} * request.kv_len) + first_key,
                     lesser(request.kv_len - first_key, 32), load);
  }
};

/// The host has checked that each row of `q` has one of these, and that it is wide enough.
struct TreeMaskTensor {
  Flags flags;
  i64 row_stride;  ///< In bytes.

  template <class Load>
  [[nodiscard]] constexpr u32 bits(const Request& request, int token, int first_key,
                                   Load load) const {
    const int first_draft = request.kv_len - request.query_len;
    const int begin = greater(first_key, first_draft);
    if (begin - first_key >= 32) return ~0U;
    const Flags row{flags.data + ((request.query_start + token) * row_stride), flags.packed};
    const int count = lesser(request.kv_len, first_key + 32) - begin;
    return low_bits(begin - first_key) |
           (row.read(begin - first_draft, count, load) << (begin - first_key));
  }
};

struct ItemMaskTensors {
  const int* prefix_lens;
  const u8* positions;
  i64 row_stride;  ///< In bytes.
  i64 width;
  bool narrow_positions;  ///< Whether they are uint16.

  template <class Load>
  [[nodiscard]] constexpr int prefix(const Request& request, int index, Load load) const {
    return clamp(load(prefix_lens + index), 0, request.kv_len);
  }

  template <class Load>
  [[nodiscard]] constexpr bool fits(const Request& request, int index, Load load) const {
    return request.kv_len - prefix(request, index, load) <= width;
  }

  /// The keys after the prefix that a query sees. The range ends just after the query's own key.
  template <class Load>
  [[nodiscard]] constexpr KeyRange item(const Request& request, int index, int token,
                                        Load load) const {
    const int end = token + request.kv_len - request.query_len + 1;
    const int entry = end - 1 - prefix(request, index, load);
    if (entry < 0) return {end, end};
    const u8* row = positions + (index * row_stride);
    const int length = narrow_positions ? load(reinterpret_cast<const u16*>(row) + entry)
                                        : load(reinterpret_cast<const int*>(row) + entry);
    return {end - clamp(length, 0, end), end};
  }

  template <class Load>
  [[nodiscard]] constexpr u32 bits(const Request& request, int index, int token, int first_key,
                                   Load load) const {
    const KeyRange own = item(request, index, token, load);
    const u32 before_item = low_bits(own.begin - first_key);
    const u32 in_prefix = low_bits(prefix(request, index, load) - first_key);
    return (in_prefix | ~before_item) & low_bits(own.end - first_key);
  }
};

struct BlockMaskTensor {
  const u8* blocks;
  i64 request_stride;  ///< In bytes, like the next; key blocks are adjacent.
  i64 row_stride;
  int query_blocks;
  int key_blocks;
  Divisor block_queries;
  Divisor block_keys;

  [[nodiscard]] constexpr bool fits(const Request& request) const {
    return request.query_len <= i64{query_blocks} * block_queries.value &&
           request.kv_len <= i64{key_blocks} * block_keys.value;
  }

  [[nodiscard]] constexpr const u8* row(int index, int query_block) const {
    return blocks + (index * request_stride) + (query_block * row_stride);
  }

  template <class Load>
  [[nodiscard]] constexpr u32 bits(const Request& request, int index, int token, int first_key,
                                   Load load) const {
    const u8* flags = row(index, block_queries.quotient(token));
    const int end = lesser(request.kv_len, first_key + 32);
    u32 bits = 0;
    int block = block_keys.quotient(first_key);
    for (int key = first_key; key < end; ++block) {
      const int next = static_cast<int>(lesser<i64>(i64{block + 1} * block_keys.value, end));
      if (load(flags + block) != 0) bits |= low_bits(next - first_key) & ~low_bits(key - first_key);
      key = next;
    }
    return bits;
  }

  /// Whether any of the queries first..last (inclusive) sees any of these keys, which exist.
  template <class Load>
  [[nodiscard]] constexpr bool any(int index, int first, int last, KeyRange keys, Load load) const {
    if (keys.end <= keys.begin) return false;
    for (int i = block_queries.quotient(first); i <= block_queries.quotient(last); ++i) {
      for (int j = block_keys.quotient(keys.begin); j <= block_keys.quotient(keys.end - 1); ++j) {
        if (load(row(index, i) + j) != 0) return true;
      }
    }
    return false;
  }
};

struct Masks {
  CustomMaskTensors custom;
  TreeMaskTensor tree;
  ItemMaskTensors items;
  BlockMaskTensor blocks;

  /// Whether the masks cover request number `index`. Nothing below may be called if they do not.
  template <class Load>
  [[nodiscard]] constexpr bool fit(u32 kinds, const Request& request, int index, Load load) const {
    return ((kinds & kCustomMask) == 0 || custom.fits(request, index, load)) &&
           ((kinds & kItemMask) == 0 || items.fits(request, index, load)) &&
           ((kinds & kBlockMask) == 0 || blocks.fits(request));
  }

  /// Bit i says whether the masks let the query see key `first_key + i`. The query must exist.
  /// The bits of keys that do not exist mean nothing.
  template <class Load>
  [[nodiscard]] constexpr u32 bits(u32 kinds, const Request& request, int index, int token,
                                   int first_key, Load load) const {
    u32 bits = ~0U;
    if ((kinds & kCustomMask) != 0) bits &= custom.bits(request, index, token, first_key, load);
    if ((kinds & kTreeMask) != 0) bits &= tree.bits(request, token, first_key, load);
    if ((kinds & kItemMask) != 0) bits &= items.bits(request, index, token, first_key, load);
    if ((kinds & kBlockMask) != 0) bits &= blocks.bits(request, index, token, first_key, load);
    return bits;
  }
};

}  // namespace pagewarp::attn
