#include "lib/db/shared_view.h"

#include <optional>

#include "lib/util/status.h"
#include "lib/util/test_point.h"

namespace qs::internal {

absl::StatusOr<std::shared_ptr<SharedView>> SharedView::Current(Core& core) {
  ReadCache& cache = core.cache();
  if (core.closed()) return ClosedError();
  if (std::shared_ptr<SharedView> shared = cache.shared_view()) {
    shared->pinned().Touch();
    return shared;
  }
  const uint64_t sequence = cache.commit_sequence();
  const uint64_t era = cache.era();
  const HotTable::Ticket ticket = cache.ticket();
  QS_ASSIGN_OR_RETURN(std::shared_ptr<Database> database, core.db().Readable());
  QS_TEST_POINT("a view is about to be taken");
  QS_ASSIGN_OR_RETURN(View view, View::Of(std::move(database)));
  auto shared = std::make_shared<SharedView>(core, era, ticket, std::move(view));
  QS_TEST_POINT("a view is about to be shared");
  cache.ShareView(shared, sequence);
  return shared;
}

// RocksDB shows a commit before the node announces it, so only RocksDB knows whether it has.
absl::StatusOr<ReadPoint> PointOnDisk(Core& core) {
  const uint64_t era = core.cache().era();
  QS_ASSIGN_OR_RETURN(const std::shared_ptr<Database> database, core.db().Readable());
  QS_ASSIGN_OR_RETURN(const std::optional<Head> head, database->ReadMeta<Head>(Head::kKey));
  QS_TEST_POINT("a read asks the disk for the index");
  if (!head) return absl::DataLossError("the database has lost its head record");
  return ReadPoint{head->index, era};
}

}  // namespace qs::internal
