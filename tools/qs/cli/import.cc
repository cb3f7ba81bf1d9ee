// The import command.
#include <malloc.h>

#include "cli/commands.h"
#include "cli/edit_writer.h"
#include "cli/import_source.h"
#include "cli/sync.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

Outcome Load(const Target& target, const ImportArgs& args, ImportSource& source) {
  uint64_t records = 0;
  uint64_t bytes = 0;
  if (source.can_read_twice() || args.dry_run) {
    QS_RETURN_IF_ERROR(NothingWritten(source.Read("checking", [&](const Edit& edit) {
      ++records;
      bytes += edit.size_bytes();
      return absl::OkStatus();
    })));
  }
  if (args.dry_run) {
    Note("would import " + Counted(records, "record") + source.remarks());
    return Exit::kSuccess;
  }
  QS_ASSIGN_OR_RETURN(const Database database, OpenToWrite(target));
  EditWriter writer(*database.writer, target.NewBatch(database), PartsFor(bytes));
  QS_RETURN_IF_ERROR(writer.Explain(source.CopyTo(writer, "importing"), "record"));
  Note("imported " + writer.Committed("record") + source.remarks());
  return Exit::kSuccess;
}

}  // namespace

Outcome RunImport(const Target& target, const ImportArgs& args) {
#ifdef M_MMAP_THRESHOLD
  // Otherwise each thread's heap keeps the copies of large values that it has freed.
  mallopt(M_MMAP_THRESHOLD, 2 << 20);  // NOLINT(concurrency-mt-unsafe): no other thread exists yet.
#endif
  CatchInterrupts();
  QS_ASSIGN_OR_RETURN(ImportSource source, ImportSource::Open(args, target.dir));
  return args.sync_prefix ? Sync(target, args, source) : Load(target, args, source);
}

}  // namespace qs::program
