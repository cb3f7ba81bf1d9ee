// Assertions of the library's own invariants. Input, disks and peers get a status instead.
#pragma once

#include <cstdio>
#include <cstdlib>

// QS_ASSERTIONS turns them on in a build that must define NDEBUG to match its dependencies.
#if defined(QS_ASSERTIONS) || !defined(NDEBUG)
#define QS_DCHECK(condition)                                                                   \
  ((condition) ? void()                                                                        \
               : (std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), \
                  std::abort()))
#else
#define QS_DCHECK(condition) static_cast<void>(false && (condition))
#endif
