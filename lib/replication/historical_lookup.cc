#include "lib/replication/historical_lookup.h"

#include <utility>

#include "lib/storage/database.h"
#include "lib/util/status.h"
#include "lib/util/test_point.h"
#include "qs/v1/replication.pb.h"

namespace qs::internal {

absl::Status CheckFetchSize(uint64_t bytes) {
  if (bytes <= 2 * kMaxValueBytes) return absl::OkStatus();
  return absl::InvalidArgumentError("a fetch asked for more than 32 MiB");
}

absl::Status LookUpVersions(const Database& database, const v1::FetchRequest& request,
                            v1::FetchReply& reply) {
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  size_t bytes = 0;
  for (const v1::FetchRequest::Version& version : request.versions()) {
    v1::FetchReply::Value& value = *reply.add_values();
    if (version.index() > reply.index()) continue;
    if (version.epoch() != lineage->EpochAt(version.index())) {
      QS_TEST_POINT("a fetch asks for a version of another history");
      value.set_other_history(true);
      continue;
    }
    QS_TEST_POINT("a fetch is about to be looked up");
    StoredResult found = database.FindAt(version.key(), version.index());
    if (absl::IsOutOfRange(found.status())) continue;  // The version has expired.
    QS_RETURN_IF_ERROR(found.status());
    if (!found->has_value() || (*found)->index != version.index()) continue;
    bytes += (*found)->bytes.size();
    QS_RETURN_IF_ERROR(CheckFetchSize(bytes));
    value.set_data(std::move((*found)->bytes));
  }
  return absl::OkStatus();
}

}  // namespace qs::internal
