// Multi-head latent attention (MLA): every head reads the same cached row of each token.
//
// A row is 512 latent channels and 64 rotary ones. The key is all of them, and the value is the
// latent ones. On a GPU every call only enqueues kernels, so it can be captured in a CUDA graph.
#pragma once

#include <memory>
#include <optional>

#include "pagewarp/attention.h"
#include "pagewarp/error.h"
#include "pagewarp/kv_layout.h"
#include "pagewarp/tensor.h"

namespace pagewarp {

/// Last axes have stride 1, and each row starts on a multiple of 16 bytes.
struct MlaCache {
  /// [pages, page_size, width], of the queries' type or kFloat8E4M3. The width is 576 for whole
  /// rows, or 512 for the latent channels alone.
  ///
  /// kUInt8 with a width of 656 is DeepSeek V3.2's record: 512 e4m3, a float32 scale for each 128
  /// of them, and 64 bfloat16. It takes kBFloat16 queries, and no other member of this struct.
  TensorView rows;
  /// [pages, page_size, 64], of the type of `rows`, if those are 512 wide. Without it such a cache
  /// has no rotary channels.
  TensorView rope;
  /// Only for FP8. Its tensor has one element, or is [pages, page_size, 4], with adjacent entries
  /// for each 128 channels and rows that start on multiples of 16 bytes.
  Scale latent_scale;
  Scale rope_scale;  ///< Only for FP8. Its tensor has one element.
};

/// Last axes have stride 1, and each row of `q`, `q_rope` and `out` starts on a multiple of 16
/// bytes. The queries have rotary channels if and only if the cache has.
struct MlaTensors {
  TensorView q;       ///< [tokens, heads, 576], or 512 wide for the latent channels alone
  TensorView q_rope;  ///< [tokens, heads, 64], if `q` is 512 wide
  MlaCache cache;
  TensorView out;  ///< [tokens, heads, 512], of the type of `q`
  TensorView lse;  ///< Optional: float32 [tokens, heads], the log-sum-exp
};

struct MlaOptions {
  /// Of the dot products. It must be given, and positive: models do not derive it from 576.
  float scale = 0;
  /// Query i of Lq sees keys up to i + Lk - Lq. Sparse MLA has no positions, and ignores it.
  bool causal = true;
  TensorView sinks;        ///< float32 [heads]: adds exp(sink) to each row's sum.
  bool lse_base2 = false;  ///< `lse` is then the natural log-sum-exp times log2(e).
  Scale q_scale;           ///< Its tensor has one element, like that of `out_scale`.
  Scale out_scale;
};

/// What a plan fixes. The maxima set grid and workspace sizes; a batch may be any size below them.
struct MlaSpec {
  Device device;
  DType dtype = DType::kBFloat16;  ///< Of the queries: kFloat16 or kBFloat16.
  int heads = 0;                   ///< 1 to 256.
  int page_size = 0;
  int max_requests = 1;
  int max_query_tokens = 0;  ///< In a whole batch.
  int max_query_len = 0;     ///< In one request; 0 means `max_query_tokens`. Give 1 for decode.
};

/// In bytes. Both are 0 on the CPU.
WorkspaceSize mla_workspace_size(const MlaSpec& spec);

/// Decode, verification and prefill over a paged cache. It is used as an AttentionPlan is.
class MlaPlan {
 public:
  MlaPlan(const MlaSpec& spec, const TensorView& workspace);
  MlaPlan(MlaPlan&&) noexcept;
  MlaPlan& operator=(MlaPlan&&) noexcept;
  ~MlaPlan();

  /// `kv` is PageLists or a BlockTable. `causal` only balances the work.
  void schedule(const TensorView& query_indptr, const KvIndex& kv, bool causal = true,
                Stream stream = nullptr);

  /// A row that sees no key gets zeros and a log-sum-exp of -inf. Rows that no request owns are
  /// left as they are.
  void run(const MlaTensors& tensors, const MlaOptions& options, Stream stream = nullptr);

  /// Waits for `stream`, then returns and clears the faults seen since the last such call.
  Status take_status(Stream stream = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The cache rows that each query token attends to.
struct ChosenSlots {
  /// int32 [tokens, count], with adjacent entries: page * page_size + offset. An entry of -1 is
  /// empty. Any other entry outside the cache is empty too, and sets kStatusBadPageId.
  TensorView slots;
  TensorView counts;  ///< Optional: int32 [tokens]. Entries from a token's count on are not read.
  TensorView status;  ///< Optional: one int32, in which faults set their bits.
};

/// In bytes, for any number of tokens and slots. The minimum is 0, and so are both on the CPU.
WorkspaceSize sparse_mla_workspace_size(Device device, int heads);

/// MLA over chosen slots, for decode and prefill alike. The workspace may hold anything, and is
/// free once the call has finished.
void sparse_mla(const MlaTensors& tensors, const ChosenSlots& chosen, const MlaOptions& options,
                const TensorView& workspace, Stream stream = nullptr);

/// Last axes have stride 1, and each row starts on a multiple of 16 bytes.
struct AppendMlaTensors {
  TensorView rows;  ///< kFloat16 or kBFloat16 [tokens, 576], or 512 wide for the latent channels
  TensorView rope;  ///< [tokens, 64], if `rows` is 512 wide and the cache has rotary channels
  MlaCache cache;
  /// int32 or int64 [tokens]: page * page_size + offset, each at most once. A token is skipped if
  /// its slot is negative or past the cache.
  TensorView slots;
  TensorView
      status;  ///< Optional: one int32, in which a slot past the cache sets kStatusBadPageId.
};

/// Writes new rows into a cache. FP8 stores value / scale, saturating. Scales for each 128 channels
/// are computed and stored: max(largest magnitude / 448, 1e-4), rounded up to a power of two if
/// `power_of_two_scales`.
void append_mla(const AppendMlaTensors& tensors, bool power_of_two_scales = true,
                Stream stream = nullptr);

}  // namespace pagewarp
