#include "gemm/checks.h"
#include "gemm/run.h"
#include "pagewarp/gemm.h"

namespace pagewarp {

std::size_t gemm_workspace_bytes() { return gemm::kMostWorkspaceBytes; }

void scaled_gemm(const ScaledGemmTensors& tensors, GemmSums sums, Stream stream) {
  const gemm::CheckedGemm call = gemm::check_scaled_gemm(Checker{"scaled_gemm"}, tensors, sums);
  gemm::run(call.device, call.form, call.problem, call.workspace, call.workspace_bytes, stream);
}

}  // namespace pagewarp
