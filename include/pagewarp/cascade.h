// Attention for requests that share prefixes. A shared key is read once for all of them.
//
// A request's keys are those of its levels, laid end to end: from the most widely shared level to
// the last, which is its own and must hold the keys of its queries.
#pragma once

#include <memory>
#include <span>

#include "pagewarp/attention.h"

namespace pagewarp {

struct CascadeSpec {
  /// `max_query_len` bounds only the last level. `batch_invariant` must be false.
  AttentionSpec attention;
  int levels = 2;  ///< From 2 to 8.
};

/// Group b of a level is rows `query_indptr[b] : query_indptr[b + 1]` of `q`, and has the keys of
/// entry b of `kv`. In the last level each group is one request.
struct CascadeLevel {
  TensorView query_indptr;  ///< int32 [groups + 1]
  KvIndex kv;
};

/// In bytes. It includes a float32 state for each level, so the CPU needs one too.
WorkspaceSize cascade_workspace_size(const CascadeSpec& spec);

/// It is made, scheduled and run like an AttentionPlan, and under the same rules.
class CascadePlan {
 public:
  CascadePlan(const CascadeSpec& spec, const TensorView& workspace);
  CascadePlan(CascadePlan&&) noexcept;
  CascadePlan& operator=(CascadePlan&&) noexcept;
  ~CascadePlan();

  /// A row that is in no group of an earlier level has no keys there.
  void schedule(std::span<const CascadeLevel> levels, const ScheduleHints& hints = {},
                Stream stream = nullptr);

  /// Gives what one pass over each request's keys would. Rows that no request of the last level
  /// owns are left as they are. A tree mask applies to the last level; other masks, positions and
  /// variants are refused.
  void run(const AttentionTensors& tensors, const AttentionOptions& options = {},
           Stream stream = nullptr);

  /// Waits for `stream`, then returns and clears the faults of every level.
  Status take_status(Stream stream = nullptr);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pagewarp
