// The setting of tests that compile: an empty cache of their own, and NVRTC or else a skip.
#pragma once

#include <gtest/gtest.h>

#include "runtime/nvrtc_search.h"
#include "runtime/setup_error.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace pagewarp::test {

class CompilerFixture : public testing::Test {
 protected:
  void SetUp() override {
    try {
      find_nvrtc();
    } catch (const SetupError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  TemporaryFolder cache_;
  ScopedVariable cache_variable_{"PAGEWARP_CACHE_DIR", cache_.path()};
};

}  // namespace pagewarp::test
