// Passing an error up from a function that returns absl::Status or absl::StatusOr. They are
// optional: no other public header includes this one.
//
//   QS_ASSIGN_OR_RETURN(const auto store, qs::Store::Open({.dir = "data"}));
//   QS_RETURN_IF_ERROR(store->Write(qs::Batch().Put("greeting", "hello")).status());
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define QS_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status qs_status = (expression); !qs_status.ok()) return qs_status; \
  } while (false)

#define QS_JOIN_TOKENS(a, b) a##b
#define QS_JOIN(a, b) QS_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define QS_ASSIGN_OR_RETURN(target, ...)                                                \
  auto QS_JOIN(qs_result, __LINE__) = (__VA_ARGS__);                                    \
  if (!QS_JOIN(qs_result, __LINE__).ok()) return QS_JOIN(qs_result, __LINE__).status(); \
  target = *std::move(QS_JOIN(qs_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
