#include "sampling/checks.h"

#include <initializer_list>
#include <limits>
#include <string>

#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {
namespace {

constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr std::initializer_list<DType> kIndexTypes = {DType::kInt32, DType::kInt64};
constexpr std::initializer_list<DType> kSeedTypes = {DType::kInt64, DType::kUInt64};

/// The first `axes` axes, at most two. One of size 1 gets stride 0, which shares its element.
Strided strided(const TensorView& tensor, int axes) {
  const auto stride = [&](int axis) { return axis < axes ? stride_bytes(tensor, axis) : 0; };
  return {static_cast<u8*>(tensor.data), stride(0), stride(1), dtype_bytes(tensor.dtype) == 8};
}

/// Checks the tensors of one call, which are all on the device of its scores.
class Call {
 public:
  Call(const Checker& check, const char* name, const TensorView& scores,
       std::initializer_list<Axis> axes)
      : check_(check), device_(scores.device) {
    check.shape(name, scores, axes);
    check.dtype(name, scores, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
    check.rows(name, scores, dtype_bytes(scores.dtype));
    const std::int64_t vocabulary = scores.shape[scores.rank - 1];
    workspace_bytes_ = workspace_bytes(check, device_, scores.shape[0], vocabulary);
    problem.rows = problem.draws = static_cast<int>(scores.shape[0]);
    problem.vocabulary = static_cast<int>(vocabulary);
    problem.chunks = ceil_div(problem.vocabulary, kChunk);
    problem.slices = Divisor::of(ceil_div(problem.vocabulary, kSlice));
    problem.scores = strided(scores, scores.rank - 1);
    problem.temperature.value = problem.top_p.value = 1;
  }

  Strided input(const char* name, const TensorView& tensor, std::initializer_list<DType> types,
                std::initializer_list<Axis> axes) const {
    check_.tensor(name, tensor, device_, types, axes);
    check_.elements(name, tensor);
    return strided(tensor, tensor.rank);
  }

  Strided output(const char* name, const TensorView& tensor, std::initializer_list<DType> types,
                 std::initializer_list<Axis> axes) const {
    const Strided result = input(name, tensor, types, axes);
    check_.distinct_elements(name, tensor);
    return result;
  }

  Strided optional_output(const char* name, const TensorView& tensor,
                          std::initializer_list<DType> types, const char* axis) const {
    return tensor.given() ? output(name, tensor, types, {{axis, problem.draws}}) : Strided{};
  }

  void filters(const SamplingFilters& filters, ScoreKind kind) {
    check_.range("kind", static_cast<std::int64_t>(kind), 0, 1);
    const PerRow<float>& temperature = filters.temperature;
    if (kind != ScoreKind::kLogits && (temperature.tensor.given() || temperature.value != 1)) {
      check_.fail("temperature is set, and scores are probabilities; it needs logits");
    }
    problem.temperature = real("temperature", temperature, kLargestFloat, "finite and at least 0");
    problem.top_p = real("top_p", filters.top_p, 1, "from 0 to 1");
    problem.min_p = real("min_p", filters.min_p, 1, "from 0 to 1");
    problem.top_k = {setting("top_k", filters.top_k.tensor, kIndexTypes, {"rows", problem.rows}),
                     filters.top_k.value};
    if (filters.top_k.value < 0) {
      check_.fail("top_k is " + std::to_string(filters.top_k.value) +
                  "; it must be positive, or 0 for no limit");
    }
    problem.joint = filters.joint;
  }

  void random(const RandomState& random, const char* axis) {
    const Axis draws{axis, problem.draws};
    const TensorView& offsets = random.offset.tensor;
    problem.seed = {setting("seed", random.seed.tensor, kSeedTypes, draws), random.seed.value};
    problem.offset = {setting("offset", offsets, kSeedTypes, draws), random.offset.value};
    problem.own_seeds = random.seed.tensor.rank == 1 && random.seed.tensor.shape[0] > 1;
    if (!random.advance) return;
    if (!offsets.given()) check_.fail("advance is set, and offset is a number; it needs a tensor");
    check_.distinct_elements("offset", offsets);
    check_.apart("offset", offsets, "seed", random.seed.tensor);
    problem.advanced_offsets = offsets.rank == 0 ? 1 : static_cast<int>(offsets.shape[0]);
  }

  void workspace(const TensorView& workspace) {
    if (device_.kind == DeviceKind::kCpu) return;
    if (check_.workspace(workspace, device_, workspace_bytes_) == 0) return;
    problem.cuts = static_cast<RowCut*>(workspace.data);
    problem.refusals = static_cast<Refusal*>(workspace.data);
    problem.tallies = reinterpret_cast<Tally*>(problem.cuts + problem.rows);
    problem.summaries = reinterpret_cast<ChunkSummary*>(problem.tallies + problem.rows);
  }

  Problem problem{};

 private:
  Strided setting(const char* name, const TensorView& tensor, std::initializer_list<DType> types,
                  Axis axis) const {
    if (!tensor.given()) return {};
    if (tensor.rank == 0) return input(name, tensor, types, {});
    if (tensor.rank == 1 && tensor.shape[0] == 1) axis.size = 1;
    return input(name, tensor, types, {axis});
  }

  Setting<float> real(const char* name, const PerRow<float>& given, float most,
                      const char* rule) const {
    if (!(given.value >= 0 && given.value <= most)) {
      check_.fail(std::string(name) + " is " + number_string(given.value) + "; it must be " + rule);
    }
    return {setting(name, given.tensor, {DType::kFloat32}, {"rows", problem.rows}), given.value};
  }

  const Checker& check_;
  Device device_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::size_t workspace_bytes(const Checker& check, Device device, std::int64_t rows,
                            std::int64_t vocabulary) {
  check.range("the vocabulary size", vocabulary, 1, kMaxVocabulary);
  check.range("the row count", rows, 0, kMaxInt / ceil_div<std::int64_t>(vocabulary, kSlice));
  if (device.kind == DeviceKind::kCpu) return 0;
  const auto chunks = static_cast<std::size_t>(ceil_div<std::int64_t>(vocabulary, kChunk));
  return static_cast<std::size_t>(rows) *
         (sizeof(RowCut) + sizeof(Tally) + (chunks * sizeof(ChunkSummary)));
}

Problem check_sample(const Checker& check, const SampleTensors& tensors,
                     const SamplingFilters& filters, const RandomState& random) {
  Call call(check, "scores", tensors.scores, {{"rows"}, {"vocabulary"}});
  Problem& problem = call.problem;
  if (tensors.rows.given()) {
    problem.draw_rows = call.input("rows", tensors.rows, kIndexTypes, {{"draws"}});
    check.range("the length of rows", tensors.rows.shape[0], 0, kMaxInt);
    problem.draws = static_cast<int>(tensors.rows.shape[0]);
    if (problem.rows == 0 && problem.draws > 0) {
      check.fail("rows is not empty, and scores has no row; a draw needs one");
    }
  }
  problem.tokens = call.output("out", tensors.tokens, kIndexTypes, {{"draws", problem.draws}});
  problem.log_probs =
      call.optional_output("log_probs", tensors.log_probs, {DType::kFloat32}, "draws");
  problem.valid = call.optional_output("valid", tensors.valid, {DType::kBool}, "draws");
  call.filters(filters, tensors.kind);
  call.random(random, "draws");
  call.workspace(tensors.workspace);
  check.apart({{"out", tensors.tokens},
               {"log_probs", tensors.log_probs},
               {"valid", tensors.valid},
               {"workspace", tensors.workspace}},
              {{"scores", tensors.scores},
               {"rows", tensors.rows},
               {"temperature", filters.temperature.tensor},
               {"top_k", filters.top_k.tensor},
               {"top_p", filters.top_p.tensor},
               {"min_p", filters.min_p.tensor},
               {"seed", random.seed.tensor},
               {"offset", random.offset.tensor}});
  return problem;
}

Problem check_filter(const Checker& check, const FilterTensors& tensors,
                     const SamplingFilters& filters) {
  const TensorView& scores = tensors.scores;
  const TensorView& out = tensors.out;
  Call call(check, "scores", scores, {{"rows"}, {"vocabulary"}});
  Problem& problem = call.problem;
  problem.float32_out = out.dtype == DType::kFloat32;
  problem.out = call.output("out", out, {problem.float32_out ? DType::kFloat32 : scores.dtype},
                            {{"rows", problem.rows}, {"vocabulary", problem.vocabulary}});
  check.rows("out", out, dtype_bytes(out.dtype));
  if (out.dtype != scores.dtype || problem.out.stride_bytes != problem.scores.stride_bytes) {
    check.apart("out", out, "scores", scores);
  }
  check.range("out_kind", static_cast<std::int64_t>(tensors.out_kind), 0, 1);
  problem.logits_out = tensors.out_kind == ScoreKind::kLogits;
  if (problem.logits_out && tensors.kind != ScoreKind::kLogits) {
    check.fail("out_kind is logits, and scores are probabilities; only logits can be masked");
  }
  problem.valid = call.optional_output("valid", tensors.valid, {DType::kBool}, "rows");
  call.filters(filters, tensors.kind);
  call.workspace(tensors.workspace);
  check.apart({{"valid", tensors.valid}, {"workspace", tensors.workspace}},
              {{"scores", scores},
               {"out", out},
               {"temperature", filters.temperature.tensor},
               {"top_k", filters.top_k.tensor},
               {"top_p", filters.top_p.tensor},
               {"min_p", filters.min_p.tensor}});
  return problem;
}

Problem check_drafts(const Checker& check, const DraftTensors& tensors, const RandomState& random) {
  const TensorView& target = tensors.target_probs;
  Call call(check, "target_probs", target, {{"requests"}, {"drafts + 1"}, {"vocabulary"}});
  Problem& problem = call.problem;
  check.range("the second axis of target_probs", target.shape[1], 1, kMaxDrafts + 1);
  problem.drafts = static_cast<int>(target.shape[1]) - 1;
  const Axis requests{"requests", problem.rows};
  const Axis drafts{"drafts", problem.drafts};
  problem.draft_probs = call.input("draft_probs", tensors.draft_probs, {target.dtype},
                                   {requests, drafts, {"vocabulary", problem.vocabulary}});
  check.rows("draft_probs", tensors.draft_probs, dtype_bytes(target.dtype));
  problem.draft_tokens =
      call.input("draft_tokens", tensors.draft_tokens, kIndexTypes, {requests, drafts});
  problem.tokens =
      call.output("out", tensors.tokens, kIndexTypes, {requests, {"drafts + 1", target.shape[1]}});
  problem.emitted = call.optional_output("emitted", tensors.emitted, kIndexTypes, "requests");
  problem.accepted = call.optional_output("accepted", tensors.accepted, kIndexTypes, "requests");
  problem.valid = call.optional_output("valid", tensors.valid, {DType::kBool}, "requests");
  call.random(random, "requests");
  call.workspace(tensors.workspace);
  check.apart({{"out", tensors.tokens},
               {"emitted", tensors.emitted},
               {"accepted", tensors.accepted},
               {"valid", tensors.valid},
               {"workspace", tensors.workspace}},
              {{"draft_probs", tensors.draft_probs},
               {"draft_tokens", tensors.draft_tokens},
               {"target_probs", target},
               {"seed", random.seed.tensor},
               {"offset", random.offset.tensor}});
  return problem;
}

}  // namespace pagewarp::sampling
