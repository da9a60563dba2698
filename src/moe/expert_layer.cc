// The public layer of experts: check the arguments, then make as many passes as it takes.
#include "moe/checks.h"
#include "moe/pass.h"
#include "moe/workspace.h"
#include "pagewarp/moe.h"

namespace pagewarp {
namespace {

/// Up to `tokens` tokens from `first`.
moe::Batch part_of(moe::Batch batch, int picks, int first, int tokens) {
  const i64 first_pair = i64{first} * picks;
  batch.picks.ids += first_pair * (batch.picks.wide_ids ? 8 : 4);
  batch.weights += first_pair;
  batch.x += first * batch.x_stride;
  batch.out += first * batch.out_stride;
  batch.tokens = lesser(tokens, batch.tokens - first);
  return batch;
}

}  // namespace

std::size_t expert_workspace_bytes(int tokens, int picks, int width, int inner_width) {
  moe::check_sizes(Checker{"expert_workspace_bytes"}, tokens, picks, width, inner_width);
  const moe::Sizes sizes{picks, width, inner_width};
  return moe::Layout::of(sizes, moe::most_pass_tokens(sizes, tokens)).bytes;
}

void expert_layer(const Experts& experts, const ExpertTensors& tensors, Stream stream) {
  const Checker check{"expert_layer"};
  const moe::Layer layer = moe::check_layer(check, experts, tensors);
  const moe::Batch batch = moe::check_batch(check, layer, tensors);
  if (batch.tokens == 0) return;
  const std::size_t bytes =
      check.workspace(tensors.workspace, layer.device, moe::Layout::of(layer.sizes, 1).bytes);
  const int tokens = moe::pass_tokens(layer.sizes, batch.tokens, bytes);
  for (int first = 0; first < batch.tokens; first += tokens) {
    moe::run_pass(layer, part_of(batch, layer.sizes.picks, first, tokens),
                  static_cast<u8*>(tensors.workspace.data), stream);
  }
}

}  // namespace pagewarp
