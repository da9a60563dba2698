// Attention over paged or ragged keys and values: prefill, decode, verification and any mix.
//
// Make a plan once from maxima, schedule it once a step, and run it once a layer. On a GPU,
// `schedule` and `run` only enqueue kernels, so both can be captured in a CUDA graph.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>

#include "pagewarp/attention_options.h"
#include "pagewarp/error.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// What a plan fixes. The maxima set grid and workspace sizes; a batch may be any size below them.
struct AttentionSpec {
  Device device;
  DType dtype = DType::kBFloat16;  ///< Of the queries: kFloat16, kBFloat16 or an FP8 type.
  int query_heads = 0;             ///< A whole multiple of `kv_heads`.
  int kv_heads = 0;
  int head_dim = 0;
  int page_size = 0;  ///< Tokens in a page of the cache, or 0 for ragged keys and values.
  int max_requests = 1;
  int max_query_tokens = 0;  ///< In a whole batch.
  int max_query_len = 0;     ///< In one request; 0 means `max_query_tokens`. Give 1 for decode.
  int value_dim = 0;         ///< The size of a value head; 0 means `head_dim`.
  std::optional<DType> kv_dtype;   ///< `dtype` if not given. fp16 and bf16 do not mix.
  std::optional<DType> out_dtype;  ///< May also be kFloat32. `dtype`, or kBFloat16 if that is FP8.
  /// A row's bits then depend neither on the rest of the batch nor on how its prompt was chunked.
  bool batch_invariant = false;
};

/// Request b owns pages `pages[indptr[b] : indptr[b + 1]]`, the last of them partly filled.
struct PageLists {
  TensorView indptr;         ///< int32 [requests + 1]
  TensorView pages;          ///< int32 [any]
  TensorView last_page_len;  ///< int32 [requests]
};

/// Request b owns the first `kv_lens[b]` tokens of the pages in row b.
struct BlockTable {
  TensorView pages;    ///< int32 [requests, any]
  TensorView kv_lens;  ///< int32 [requests]
};

/// Request b owns rows `indptr[b] : indptr[b + 1]` of unpaged keys and values.
struct RaggedKv {
  TensorView indptr;  ///< int32 [requests + 1]
};

using KvIndex = std::variant<PageLists, BlockTable, RaggedKv>;

/// What the runs will probably ask for. Hints balance the work; results are right for any value.
struct ScheduleHints {
  bool causal = true;
  std::optional<int> window_left;
};

/// The last axis of `q`, `k`, `v` and `out` has stride 1, and each of their rows starts on a
/// multiple of 16 bytes, or of 8 where that is all that divides a row's size.
struct AttentionTensors {
  TensorView q;    ///< [tokens, query_heads, head_dim]
  TensorView k;    ///< NHD: [pages, page_size, kv_heads, head_dim]; ragged: without the first axis
  TensorView v;    ///< The shape of `k` but for `value_dim`, with strides of its own
  TensorView out;  ///< [tokens, query_heads, value_dim]
  TensorView lse;  ///< Optional: float32 [tokens, query_heads], the log-sum-exp
};

/// Any size from `minimum` up works. Below `preferred`, long requests are split less finely.
struct WorkspaceSize {
  std::size_t minimum = 0;
  std::size_t preferred = 0;
};

/// In bytes. Both are 0 on the CPU.
WorkspaceSize attention_workspace_size(const AttentionSpec& spec);

/// Use a plan from one thread and one stream at a time. Different plans are independent.
class AttentionPlan {
 public:
  /// `workspace` is a contiguous tensor of any type and content, aligned to 16 bytes. It belongs
  /// to this plan until the last call, or graph replay, has finished.
  AttentionPlan(const AttentionSpec& spec, const TensorView& workspace);
  AttentionPlan(AttentionPlan&&) noexcept;
  AttentionPlan& operator=(AttentionPlan&&) noexcept;
  ~AttentionPlan();

  /// Reads the lengths of a batch, and divides its work. Request b owns rows
  /// `query_indptr[b] : query_indptr[b + 1]` of `q`. Page ids are read later, by each run.
  void schedule(const TensorView& query_indptr, const KvIndex& kv, const ScheduleHints& hints = {},
                Stream stream = nullptr);

  /// Computes the scheduled batch. A row that sees no key gets zeros and a log-sum-exp of -inf.
  /// Rows that no request owns are left as they are.
  void run(const AttentionTensors& tensors, const AttentionOptions& options = {},
           Stream stream = nullptr);

  /// Waits for `stream`, then returns and clears the faults seen since the last such call.
  Status take_status(Stream stream = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// One request with unpaged `k` and `v`. The workspace is that of a spec with `page_size` 0,
/// `max_requests` 1 and `max_query_tokens` the rows of `q`; it is free once the call has finished.
void attention(const AttentionTensors& tensors, const AttentionOptions& options,
               const TensorView& workspace, Stream stream = nullptr);

}  // namespace pagewarp
