// The commands backup, restore and promote, which take every database unless one is named.
#include <filesystem>
#include <functional>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "qs/archive.h"
#include "qs/recovery.h"
#include "util/folder.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"
#include "util/whole_file.h"

namespace qs::program {
namespace {

namespace fs = std::filesystem;

using Names = std::vector<std::string>;

// Otherwise the copy needs names, and so has the layout of a directory with named databases.
bool IsOneDatabase(const Target& target, const Names& names) {
  return target.db_given || names == Names{std::string(kDefaultDatabase)};
}

absl::StatusOr<Names> ChooseDatabases(const Target& target,
                                      absl::FunctionRef<absl::StatusOr<Names>()> list) {
  if (target.db_given) return Names{target.db};
  absl::StatusOr<Names> listed = list();
  if (absl::IsUnimplemented(listed.status())) {
    return Invalid("the server is too old to list its databases; name one with --db");
  }
  QS_ASSIGN_OR_RETURN(Names names, std::move(listed));
  // Asking for the default one gives the error that fits the source.
  if (names.empty()) names.emplace_back(kDefaultDatabase);
  return names;
}

absl::StatusOr<Names> ChooseDatabasesOf(const Target& target) {
  return ChooseDatabases(target, [&] { return DatabasesOf(target); });
}

// Has `copy` fill a folder for each database, and moves them all into `dir` with one rename. So no
// failure or crash leaves some of them to pass for all.
absl::Status CopyTogether(
    const Names& names, const fs::path& dir,
    absl::FunctionRef<absl::Status(const std::string& name, const std::string& to)> copy) {
  if (dir.empty()) return Invalid("the directory's name is empty");
  QS_ASSIGN_OR_RETURN(const Names held, NamesIn(dir));
  if (!held.empty()) return Invalid("{} is not empty: it holds {}", dir.string(), Quote(held[0]));
  const fs::path staging = PartialName(dir / kNamedFolder);
  const absl::Cleanup discard = [&staging] {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
  };
  for (const std::string& name : names) {
    QS_RETURN_IF_ERROR(Within(fmt::format("nothing was kept, since the database {} failed", name),
                              copy(name, staging / FolderOf(name))));
  }
  return RenameDurably(staging, dir / kNamedFolder);
}

absl::Status BackUpOne(Target source, const std::string& name, const std::string& to) {
  source.db = name;
  if (!source.server.empty()) return Backup(source.client_options(), to);
  QS_ASSIGN_OR_RETURN(const Database database, OpenToRead(source));
  return database.node->Backup(to);
}

absl::StatusOr<uint64_t> RestoreOne(const RecoveryArgs& args, const std::string& name,
                                    const std::string& to) {
  if (IsArchiveUrl(args.backup)) {
    return RestoreFromArchive({args.backup, to, name, args.at, args.min_generation});
  }
  // A backup of one database is that database's own directory, whatever its name was.
  if (!HasNamedDatabases(args.backup)) return Restore(args.backup, to, args.min_generation);
  QS_ASSIGN_OR_RETURN(const std::string from, DatabaseDir(args.backup, name));
  return Restore(from, to, args.min_generation);
}

absl::Status PromoteOne(Target target, const std::string& name, uint64_t min_generation) {
  target.db = name;
  if (target.server.empty()) {
    QS_ASSIGN_OR_RETURN(const std::string dir, ClosedDir(target, "promote"));
    return NoteGeneration(dir, Promote(dir, min_generation)).status();
  }
  QS_ASSIGN_OR_RETURN(const uint64_t generation, Promote(target.client_options(), min_generation));
  Note(
      fmt::format("{} is now the root of generation {} of the database {}; before it restarts, "
                  "give it --role root in place of its upstreams",
                  target.server, generation, name));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ClosedDir(const Target& target, std::string_view command) {
  if (target.dir.empty()) {
    return Invalid("{} works on a directory that no server has open; use --dir", command);
  }
  return DatabaseDir(target.dir, target.db);
}

Outcome NoteGeneration(const std::string& dir, const absl::StatusOr<uint64_t>& generation) {
  QS_RETURN_IF_ERROR(generation.status());
  Note(fmt::format("{} is now the root of generation {}; serve it with --role root", dir,
                   *generation));
  return Exit::kSuccess;
}

Outcome RunBackup(const Target& target, const RecoveryArgs& args) {
  QS_ASSIGN_OR_RETURN(const Names names, ChooseDatabasesOf(target));
  const auto copy = std::bind_front(BackUpOne, target);
  QS_RETURN_IF_ERROR(IsOneDatabase(target, names) ? copy(names[0], args.backup)
                                                  : CopyTogether(names, args.backup, copy));
  const bool listed = !target.server.empty() && !target.db_given;
  Note(fmt::format("backed up {} ({}) to {}{}", Counted(names.size(), "database"),
                   absl::StrJoin(names, ", "), args.backup,
                   listed ? "; that is all that this credential may read" : ""));
  return Exit::kSuccess;
}

Outcome RunRestore(const Target& target, const RecoveryArgs& args) {
  QS_ASSIGN_OR_RETURN(const std::string dir, ClosedDir(target, "restore"));
  const bool archived = IsArchiveUrl(args.backup);
  if (args.at && !archived) return Invalid("--at is for an archive; a backup holds one index");
  QS_ASSIGN_OR_RETURN(const Names names, ChooseDatabases(target, [&] {
                        return archived ? ListArchivedDatabases(args.backup)
                                        : DatabasesIn(args.backup);
                      }));
  if (IsOneDatabase(target, names)) return NoteGeneration(dir, RestoreOne(args, names[0], dir));

  if (args.at && names.size() > 1) {
    return Invalid("--at is an index of one database; name one of {} with --db",
                   absl::StrJoin(names, ", "));
  }
  std::vector<uint64_t> generations;
  QS_RETURN_IF_ERROR(CopyTogether(names, target.dir, [&](const auto& name, const auto& to) {
    QS_ASSIGN_OR_RETURN(generations.emplace_back(), RestoreOne(args, name, to));
    return absl::OkStatus();
  }));
  for (size_t i = 0; i < names.size(); ++i) {
    Note(fmt::format("the database {} is now the root of generation {}", names[i], generations[i]));
  }
  Note(fmt::format("serve them with --role root --dir {} --db {}", target.dir,
                   absl::StrJoin(names, " --db ")));
  return Exit::kSuccess;
}

Outcome RunPromote(const Target& target, const RecoveryArgs& args) {
  const absl::StatusOr<Names> names = ChooseDatabasesOf(target);
  if (absl::IsPermissionDenied(names.status())) {
    return Within("cannot list the databases, so name one with --db", names.status());
  }
  QS_RETURN_IF_ERROR(names.status());
  // One that fails must not keep the others without a root.
  Names failures;
  for (const std::string& name : *names) {
    const absl::Status status = PromoteOne(target, name, args.min_generation);
    if (status.ok()) continue;
    if (names->size() == 1) return status;
    failures.push_back(
        fmt::format("the database {} was not promoted: {}", name, std::string(status.message())));
  }
  if (!failures.empty()) return absl::FailedPreconditionError(absl::StrJoin(failures, "; "));
  return Exit::kSuccess;
}

}  // namespace qs::program
