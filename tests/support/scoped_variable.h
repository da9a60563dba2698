// An environment variable that is changed for the length of a scope.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace pagewarp::test {

class ScopedVariable {
 public:
  /// pagewarp reads an empty value as unset.
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_value_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { old_value_ ? setenv(name_, old_value_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_value_;
};

}  // namespace pagewarp::test
