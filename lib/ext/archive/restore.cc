#include "lib/api/exit.h"
#include "lib/api/open.h"
#include "lib/ext/archive/archive_link.h"
#include "qs/archive.h"
#include "qs/recovery.h"

namespace qs {

absl::StatusOr<uint64_t> RestoreFromArchive(const ArchiveRestoreOptions& options) {
  QS_ASSIGN_OR_RETURN(const auto use, internal::BeginStorageUse());
  QS_ASSIGN_OR_RETURN(auto source, internal::ArchiveSource::Open({options.url, options.database}));
  QS_RETURN_IF_ERROR(internal::FillNewReplica(options.dir, [&](internal::Core& core) {
    return internal::Annotate(internal::LoadArchive(source, options.index, core),
                              "cannot restore " + internal::Quote(options.url));
  }));
  // The copy has the archive's newest lineage whatever its index, so this outranks the archive.
  return Promote(options.dir, options.min_generation);
}

}  // namespace qs
