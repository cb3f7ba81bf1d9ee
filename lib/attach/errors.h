// How the attach library reports errors. It has no C++ runtime to draw on.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

namespace qs::internal::attach {

// Results beside those of <qs/attach.h>, which no caller sees.
inline constexpr int kNotInMemory = -100;
inline constexpr int kTryAgain = -101;  // The last error has the cause.

// These set the thread's last error, and return `code`. The second adds the text of errno.
[[gnu::cold, gnu::format(printf, 2, 3)]] int Fail(int code, const char* format, ...);
[[gnu::cold]] int FailWithErrno(int code, const char* action, const char* path);

// The buffer of the thread's last error. The arguments of Fail may point into it.
std::span<char> LastErrorText();

// After a send or receive has failed: whether errno says only that the socket was not ready.
inline bool MustWait() { return errno == EAGAIN || errno == EINTR; }

}  // namespace qs::internal::attach
