// A driver, GPU or compiler that is missing or unfit.
#pragma once

#include <string>
#include <utility>

#include "pagewarp/error.h"

namespace pagewarp {

/// Keeps the problem and its remedy apart, so that `diagnose` can show each in its place.
class SetupError : public Error {
 public:
  SetupError(std::string problem, std::string remedy)
      : Error(problem + ". " + remedy), problem_(std::move(problem)), remedy_(std::move(remedy)) {}

  [[nodiscard]] const std::string& problem() const { return problem_; }
  [[nodiscard]] const std::string& remedy() const { return remedy_; }

 private:
  std::string problem_;
  std::string remedy_;
};

/// The machine has no NVIDIA driver or no visible GPU, as opposed to a broken one.
class NoGpuError : public SetupError {
 public:
  using SetupError::SetupError;
};

}  // namespace pagewarp
