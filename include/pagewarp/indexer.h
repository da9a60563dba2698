// DeepSeek's sparse indexer: a cheap score for every cached token, and the choice of the best.
//
// The logit of query row i and key j is the sum over heads h of weights[i, h] * relu(q[i, h] .
// k[j]). On a GPU every call only enqueues kernels, so it can be captured in a CUDA graph.
#pragma once

#include <cstdint>
#include <variant>

#include "pagewarp/attention.h"
#include "pagewarp/error.h"
#include "pagewarp/tensor.h"
#include "pagewarp/top_k.h"

namespace pagewarp {

/// There are 32 or 64 heads of 128 channels. `q` has a last axis of stride 1, and rows that start
/// on multiples of 16 bytes. Queries and keys are both FP8 or both MXFP4.
struct IndexerQueries {
  /// FP8: kFloat8E4M3 [rows, heads, 128]. MXFP4: kUInt8 [rows, heads, 64].
  TensorView q;
  TensorView scales;   ///< Only MXFP4: int32 [rows, heads], a UE8M0 byte for each 32 channels
  TensorView weights;  ///< float32 [rows, heads]
};

/// Each request has the same number n of query rows, from 1 to 8.
struct PagedIndexerKeys {
  /// kUInt8 [pages, page_size, 132] for FP8, or 68 wide for MXFP4, with pages of 32, 64 or 128
  /// tokens. A page holds its tokens' data, then their scales, and starts on a multiple of 16
  /// bytes.
  TensorView cache;
  TensorView pages;  ///< int32 [requests, any]
  /// int32 [requests]: row t of request b has the first `lengths[b] - n + 1 + t` keys.
  /// int32 [requests, n]: it has the first `lengths[b, t]`.
  TensorView lengths;
  /// Optional: from `indexer_schedule`. It only balances the work; any content gives right results.
  TensorView schedule;
  /// Only MXFP4 with pages of 128: scale word s of a page belongs to token 32 * (s % 4) + s / 4.
  bool interleaved_scales = false;
};

/// Row i has keys `starts[i] : ends[i]`.
struct RaggedIndexerKeys {
  TensorView k;       ///< [keys, 128] or [keys, 64], of the type of `q`
  TensorView scales;  ///< [keys], adjacent: float32 for FP8, int32 for MXFP4
  TensorView starts;  ///< int32 [rows]
  TensorView ends;    ///< int32 [rows]
};

using IndexerKeys = std::variant<PagedIndexerKeys, RaggedIndexerKeys>;

/// The rows of a schedule for this device: one more than its SMs, or 2 on the CPU.
int indexer_schedule_rows(Device device);

/// Divides the keys of up to 16384 requests evenly. `lengths` is that of PagedIndexerKeys, and
/// `schedule` is contiguous int32 [2 or more, 2].
void indexer_schedule(const TensorView& lengths, const TensorView& schedule,
                      Stream stream = nullptr);

struct IndexerLogits {
  /// kFloat32, kFloat16 or kBFloat16 [rows, columns], with adjacent columns. Column j is key j.
  TensorView logits;
  bool fill = false;  ///< Whether columns that are not a row's keys get -inf, or are left alone.
  /// Optional: one int32. Keys past the table, `k` or the columns are left out, and set
  /// kStatusBadKvLength. A page outside the cache reads as zeros, and sets kStatusBadPageId.
  TensorView status;
};

void indexer_logits(const IndexerQueries& queries, const IndexerKeys& keys,
                    const IndexerLogits& out, Stream stream = nullptr);

/// In bytes, for rows of up to `max_keys` keys; for ragged keys that is all of `k`. Below
/// `preferred`, which is at most 256 MiB unless the minimum is more, rows go in more pieces.
WorkspaceSize indexer_select_workspace_size(Device device, int rows, int max_keys);

struct IndexerSelection {
  /// int32 [rows, k]: each row's k keys of highest logit, in the keys' order, then -1s. A paged key
  /// is given as its slot, page * page_size + offset, and a ragged one as its row of `k`.
  TensorView slots;
  /// Later keys of a paged row are left out, and set kStatusBadKvLength. 0 means all that the table
  /// can hold.
  int max_keys = 0;
  TieBreak ties = TieBreak::kLowerIndex;
  TensorView status;  ///< Optional: as in IndexerLogits
};

/// `indexer_logits` in float32, then `top_k`. The workspace may hold anything, and is free once the
/// call has finished.
void indexer_select(const IndexerQueries& queries, const IndexerKeys& keys,
                    const IndexerSelection& out, const TensorView& workspace,
                    Stream stream = nullptr);

struct AppendIndexerTensors {
  /// kFloat16, kBFloat16 or kFloat32 [tokens, 128], with rows that start on multiples of 16 bytes
  TensorView k;
  TensorView cache;  ///< As in PagedIndexerKeys. Its width picks the format.
  /// int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is skipped if
  /// its slot is negative or past the cache.
  TensorView slots;
  TensorView
      status;  ///< Optional: one int32, in which a slot past the cache sets kStatusBadPageId.
};

struct AppendIndexerOptions {
  bool power_of_two_scales = false;  ///< Rounds FP8 scales up. MXFP4 scales always are.
  bool interleaved_scales = false;   ///< As in PagedIndexerKeys.
};

/// Quantises keys into a cache. With m = max(largest magnitude, 1e-4), the scale is m / 448 for a
/// token in FP8, and m / 6 for each 32 channels in MXFP4.
void append_indexer(const AppendIndexerTensors& tensors, const AppendIndexerOptions& options = {},
                    Stream stream = nullptr);

}  // namespace pagewarp
