// The message of an expected exception.
#pragma once

#include <string>

namespace pagewarp::test {

/// What `action` throws as an E, or "(nothing was thrown)". Other exceptions pass through.
template <class E, class Action>
std::string thrown(Action action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace pagewarp::test
