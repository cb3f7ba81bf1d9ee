#include "serve/write_routes.h"

#include <optional>
#include <string>
#include <string_view>

#include "formats/json.h"
#include "qs/front_end.h"
#include "serve/batch_json.h"
#include "serve/http_api.h"
#include "util/text.h"

namespace qs::program {
namespace {

absl::StatusOr<Index> Commit(Node& node, const Grant& grant, Batch& batch) {
  QS_RETURN_IF_ERROR(grant.Check(batch));
  return WriteTo(node, batch.SetAuthor(grant.name));
}

HttpResponse ToResponse(Node& node, const absl::StatusOr<Index>& index) {
  if (absl::IsAborted(index.status())) return TextResponse(412, Message(index.status()));
  if (absl::IsFailedPrecondition(index.status())) return TextResponse(409, Message(index.status()));
  if (!index.ok()) return ErrorResponse(index.status());
  HttpResponse response = JsonResponse(JsonObject().Number("index", *index).ToLine());
  Describe(node.position(), response);
  return response;
}

// Aborted unless the request's conditions hold for `stored`. Either form's ETag names a value.
absl::Status CheckConditions(const HttpRequest& request, const std::optional<StoredEntry>& stored) {
  if (!stored) {
    return request.headers.Has("if-match") ? absl::AbortedError("the key is absent")
                                           : absl::OkStatus();
  }
  const ValueTag decoded(*stored, false);
  const ValueTag compressed(*stored, true);
  if (!PassesIfMatch(request, decoded.text()) && !PassesIfMatch(request, compressed.text())) {
    return absl::AbortedError("the value does not have an ETag that If-Match lists");
  }
  if (!PassesIfNoneMatch(request, decoded.text()) ||
      !PassesIfNoneMatch(request, compressed.text())) {
    return absl::AbortedError("the key has a value that If-None-Match rules out");
  }
  return absl::OkStatus();
}

// An ETag holds more than an index, so it is compared here, and the write then requires that the
// key is still as it was read. If it is not, a condition such as "If-Match: *" may yet hold.
absl::StatusOr<Index> CommitIf(Node& node, const Grant& grant, const HttpRequest& request,
                               std::string_view key, const Batch& batch) {
  constexpr int kTries = 16;
  QS_RETURN_IF_ERROR(grant.Check(batch));
  if (node.position().role != Role::kRoot) {
    return absl::FailedPreconditionError("this node is not a root; write to the root");
  }
  for (int tries = 0; tries < kTries; ++tries) {
    QS_ASSIGN_OR_RETURN(const std::optional<StoredEntry> stored,
                        node.GetStored(key, {.fill_cache = false}));
    QS_RETURN_IF_ERROR(CheckConditions(request, stored));
    Batch conditional = batch;
    absl::StatusOr<Index> index =
        Commit(node, grant, conditional.RequireIndex(key, stored ? stored->index : 0));
    if (!absl::IsAborted(index.status())) return index;
  }
  return absl::UnavailableError("other writes keep changing the key; nothing was written");
}

absl::StatusOr<Index> ChangeKey(Node& node, const Grant& grant, const HttpRequest& request) {
  QS_ASSIGN_OR_RETURN(const std::string_view key, KeyOf(request));
  Batch batch;
  if (request.method == "DELETE") {
    QS_RETURN_IF_ERROR(request.AllowParameters({"db", "key", "message"}));
    batch.Delete(key);
  } else {
    QS_RETURN_IF_ERROR(request.AllowParameters({"db", "key", "message", "ttl"}));
    if (request.query.contains("ttl")) {
      const absl::StatusOr<absl::Duration> ttl = ParseDuration(request.Parameter("ttl"));
      QS_RETURN_IF_ERROR(Within("ttl", ttl.status()));
      batch.Put(key, request.body, *ttl);
    } else {
      batch.Put(key, request.body);
    }
  }
  QS_RETURN_IF_ERROR(batch.SetMessage(request.Parameter("message")).Validate());
  if (request.headers.Has("if-match") || request.headers.Has("if-none-match")) {
    return CommitIf(node, grant, request, key, batch);
  }
  return Commit(node, grant, batch);
}

absl::StatusOr<Index> CommitBatch(Node& node, const Grant& grant, const HttpRequest& request) {
  QS_RETURN_IF_ERROR(request.AllowParameters({"db"}));
  if (request.headers.Has("if-match") || request.headers.Has("if-none-match")) {
    return Invalid("a batch has its conditions in its body, not in headers");
  }
  QS_ASSIGN_OR_RETURN(Batch batch, ParseBatchJson(request.body));
  return Commit(node, grant, batch);
}

}  // namespace

HttpResponse WriteKey(Node& node, const Grant& grant, const HttpRequest& request) {
  return ToResponse(node, ChangeKey(node, grant, request));
}

HttpResponse WriteBatch(Node& node, const Grant& grant, const HttpRequest& request) {
  return ToResponse(node, CommitBatch(node, grant, request));
}

}  // namespace qs::program
