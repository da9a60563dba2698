#include "moe/pass.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <limits>

#include "core/element.h"
#include "gemm/run.h"
#include "gemm/sources.h"
#include "layers/checks.h"
#include "layers/cuda.h"
#include "moe/cpu.h"
#include "moe/cuda.h"
#include "moe/workspace.h"
#include "pagewarp/layers.h"

namespace pagewarp::moe {
namespace {

/// The activations of a product: [rows, depth], and after FP8 ones their scales as [block, rows].
struct Input {
  const Product& product;
  u8* data;
  int rows;
  int depth;

  [[nodiscard]] i64 row_bytes() const { return i64{depth} * (product.quantised() ? 1 : 2); }

  [[nodiscard]] float* scales() const {
    return product.quantised() ? reinterpret_cast<float*>(data + (rows * row_bytes())) : nullptr;
  }

  [[nodiscard]] LayerOutput as_output(DType dtype, Device device) const {
    if (!product.quantised()) {
      return {.values = TensorView::contiguous(data, dtype, device, {rows, depth})};
    }
    TensorView blocks = TensorView::contiguous(scales(), DType::kFloat32, device,
                                               {rows, ceil_div(depth, gemm::kScaleBlock)});
    blocks.strides = {1, rows};
    return {.values = TensorView::contiguous(data, DType::kFloat8E4M3, device, {rows, depth}),
            .scales = blocks};
  }
};

/// What the first product is asked to take on.
gemm::Fusion wanted_fusion(const Layer& layer) {
  constexpr std::array kGates{gemm::Gate::kSilu, gemm::Gate::kGelu, gemm::Gate::kGeluTanh};
  // Only the gate's own kernel can quantise.
  const gemm::Gate gate = layer.down.quantised()
                              ? gemm::Gate::kNone
                              : kGates.at(static_cast<std::size_t>(layer.activation));
  return {.gate = gate, .gathers = !layer.gate_up.quantised()};
}

Config scatter_config(const Layer& layer, gemm::Fusion fusion) {
  if (fusion.gathers) return {Step::kSort, element_of(layer.dtype)};
  return {layer.gate_up.quantised() ? Step::kQuantisedScatter : Step::kScatter,
          element_of(layer.dtype)};
}

Config combine_config(const Layer& layer) { return {Step::kCombine, element_of(layer.dtype)}; }

class Pass {
 public:
  Pass(const Layer& layer, int tokens, u8* workspace, Stream stream)
      : layer_(layer),
        rows_(tokens * layer.sizes.picks),
        workspace_(workspace),
        layout_(Layout::of(layer.sizes, tokens)),
        inputs_{{{layer.gate_up, workspace + layout_.rows, rows_, layer.sizes.width},
                 {layer.down, workspace + layout_.activated, rows_, layer.sizes.inner_width}}},
        stream_(stream) {}

  /// Rows that no pair has hold anything. The gate works on them too, and nothing else does.
  void run(const Batch& batch) const {
    gemm::Fusion wanted = wanted_fusion(layer_);
    if ((batch.tokens - 1) * batch.x_stride > std::numeric_limits<u32>::max()) {
      wanted.gathers = false;
    }
    const gemm::Fusion fusion = fusion_for(layer_.gate_up, wanted);
    scatter(batch, fusion);
    if (fusion.gate == gemm::Gate::kNone) {
      multiply(0, layout_.gate_up, batch, fusion);
      gated_activation(gate_input(), gate_output(), layer_.activation, stream_);
    } else {
      multiply(0, layout_.activated, batch, fusion);
    }
    multiply(1, layout_.rows, batch, {});
    combine(batch);
  }

  [[nodiscard]] TensorView gate_input() const {
    return TensorView::contiguous(workspace_ + layout_.gate_up, layer_.dtype, layer_.device,
                                  {rows_, i64{2} * layer_.sizes.inner_width});
  }

  [[nodiscard]] LayerOutput gate_output() const {
    return inputs_[1].as_output(layer_.dtype, layer_.device);
  }

 private:
  template <class T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(workspace_ + offset);
  }

  template <class Args>
  void run_end(const Config& config, const Args& args) const {
    if (layer_.device.kind == DeviceKind::kCpu) {
      run_on_cpu(config, args);
    } else {
      run_on_cuda(layer_.device.index, config, args, stream_);
    }
  }

  [[nodiscard]] int tile_tokens(int index) const {
    const auto& [form, problem] = inputs_[index].product;
    return gemm::tile_tokens(layer_.device, form, rows_, problem.channels, problem.depth,
                             problem.experts);
  }

  [[nodiscard]] gemm::Fusion fusion_for(const Product& product, gemm::Fusion wanted) const {
    return gemm::fusion_for(layer_.device, product.form, rows_, product.problem, wanted);
  }

  void scatter(const Batch& batch, gemm::Fusion fusion) const {
    run_end(scatter_config(layer_, fusion),
            Scatter{.picks = batch.picks,
                    .x = batch.x,
                    .x_stride = batch.x_stride,
                    .tokens = batch.tokens,
                    .token_picks = layer_.sizes.picks,
                    .width = layer_.sizes.width,
                    .tile_tokens = {tile_tokens(0), tile_tokens(1)},
                    .pair_rows = at<int>(layout_.pair_rows),
                    .rows = inputs_[0].data,
                    .scales = inputs_[0].scales(),
                    .tiles = {at<gemm::TokenTile>(layout_.tiles[0]),
                              at<gemm::TokenTile>(layout_.tiles[1])},
                    .tile_counts = at<int>(layout_.tile_counts),
                    .status = batch.status});
  }

  void multiply(int index, std::size_t out, const Batch& batch, gemm::Fusion fusion) const {
    const Input& input = inputs_[index];
    gemm::Form form = input.product.form;
    form.fusion = fusion;
    gemm::Problem problem = input.product.problem;
    problem.activations = fusion.gathers ? batch.x : input.data;
    problem.token_stride = input.row_bytes();
    problem.token_block_scales = {.data = input.scales(), .stride = 1, .depth_stride = rows_};
    problem.out = at<u8>(out);
    problem.out_stride = i64{fusion.gate == gemm::Gate::kNone ? 2 : 1} * problem.channels;
    problem.tokens = rows_;
    problem.token_tiles = at<gemm::TokenTile>(layout_.tiles[index]);
    problem.token_tile_count = at<int>(layout_.tile_counts) + index;
    gemm::run(layer_.device, form, problem, nullptr, 0, stream_,
              fusion.gathers ? at<u32>(layout_.rows) : nullptr);
  }

  void combine(const Batch& batch) const {
    run_end(combine_config(layer_), Combine{.rows = at<u8>(layout_.rows),
                                            .pair_rows = at<int>(layout_.pair_rows),
                                            .weights = batch.weights,
                                            .out = batch.out,
                                            .out_stride = batch.out_stride,
                                            .tokens = batch.tokens,
                                            .token_picks = layer_.sizes.picks,
                                            .width = layer_.sizes.width});
  }

  const Layer& layer_;
  int rows_;
  u8* workspace_;
  Layout layout_;
  std::array<Input, 2> inputs_;
  Stream stream_;
};

/// That of a pass over one token, as it does not depend on their number.
layers::Config gate_config(const Layer& layer) {
  std::vector<u8> workspace(Layout::of(layer.sizes, 1).bytes);
  const Pass pass(layer, 1, workspace.data(), nullptr);
  return layers::check_gate(Checker{"expert_layer"}, pass.gate_input(), pass.gate_output(),
                            layer.activation)
      .config;
}

}  // namespace

void run_pass(const Layer& layer, const Batch& batch, u8* workspace, Stream stream) {
  Pass(layer, batch.tokens, workspace, stream).run(batch);
}

std::vector<KernelSource> kernel_sources(const Layer& layer, const DeviceLimits& limits) {
  std::vector<KernelSource> sources{kernel_source(scatter_config(layer, {}), limits),
                                    kernel_source(combine_config(layer), limits),
                                    layers::kernel_source(gate_config(layer), limits)};
  const auto add = [&](Product product, gemm::Fusion fusion, int channels, int depth) {
    product.form.fusion = fusion;
    std::ranges::copy_if(
        gemm::kernel_sources(product.form, channels, depth, product.problem.experts, limits),
        std::back_inserter(sources),
        [&](const KernelSource& source) { return std::ranges::count(sources, source) == 0; });
  };
  const gemm::Fusion wanted = wanted_fusion(layer);
  const int channels = 2 * layer.sizes.inner_width;
  // The stride of `x` can rule out a gather.
  add(layer.gate_up, {.gate = wanted.gate}, channels, layer.sizes.width);
  add(layer.down, {}, layer.sizes.width, layer.sizes.inner_width);
  if (wanted.gathers && limits.hopper_kernels) {
    add(layer.gate_up, wanted, channels, layer.sizes.width);
    sources.push_back(kernel_source(scatter_config(layer, wanted), limits));
  }
  return sources;
}

}  // namespace pagewarp::moe
