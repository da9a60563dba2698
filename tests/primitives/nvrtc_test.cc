// With no GPU, this is what keeps the kernels of this folder fit to run on one.
#include <string>

#include "primitives/programs.h"
#include "runtime/compile.h"

namespace pagewarp::test {
namespace {

TEST(Nvrtc, CompilesThePrograms) {
  try {
    for (const KernelSource& source :
         {kPortableCases.source(80), kPortableCases.source(90), kHopperCases.source(90),
          kNumberCases.source(80), kNumberCases.source(89), kNumberCases.source(90, 80),
          kNumberCases.source(90), kMixedCases.source(80), kMixedCases.source(90)}) {
      const CompiledKernel kernel = fetch_cubin(source);
      EXPECT_FALSE(kernel.cubin.empty());
      // A GPU would then run something other than the instructions under test.
      for (const char* sign : {"Performance Loss", "injected", "ignored"}) {
        EXPECT_EQ(kernel.log.find(sign), std::string::npos) << kernel.log;
      }
    }
  } catch (const SetupError& error) {
    GTEST_SKIP() << error.what();
  }
}

}  // namespace
}  // namespace pagewarp::test
