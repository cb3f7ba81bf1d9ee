#include "lib/attach/errors.h"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace qs::internal::attach {
namespace {

using Text = std::array<char, 512>;
constinit thread_local Text last_error = {};

}  // namespace

int Fail(int code, const char* format, ...) {
  Text text;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  last_error = text;
  return code;
}

int FailWithErrno(int code, const char* action, const char* path) {
  snprintf(last_error.data(), last_error.size(), "cannot %s %s: %m", action, path);
  return code;
}

std::span<char> LastErrorText() { return last_error; }

}  // namespace qs::internal::attach
