#include "lib/storage/generations.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "lib/storage/expiry_index.h"
#include "lib/storage/files.h"
#include "lib/storage/generation_step.h"
#include "lib/storage/log_entry.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

namespace fs = std::filesystem;

// As `qs import` reads it.
std::string JsonField(std::string_view name, std::string_view bytes) {
  if (!std::ranges::all_of(bytes, [](unsigned char c) { return absl::ascii_isprint(c); })) {
    return fmt::format(R"("{}_base64":"{}")", name, absl::Base64Escape(AbslView(bytes)));
  }
  return fmt::format(R"("{}":"{}")", name,
                     absl::StrReplaceAll(AbslView(bytes), {{"\\", "\\\\"}, {"\"", "\\\""}}));
}

absl::Status CloseDurably(std::ofstream& file, const std::string& path) {
  file.close();
  return file.fail() ? FileError("write", path) : SyncPath(path);
}

// Each key is saved once, as its last write left it, so the two files can be applied in any order.
absl::Status SaveChanges(const Database& old, Index after, const std::string& folder,
                         uint64_t max_bytes = UINT64_MAX) {
  uint64_t bytes = 0;
  std::ofstream puts(folder + "/puts.jsonl");
  std::ofstream deletes(folder + "/deletes.jsonl");
  const auto save = [&](std::string_view encoded) -> absl::StatusOr<bool> {
    QS_ASSIGN_OR_RETURN(const LogEntry entry, LogEntry::Decode(encoded));
    // The new root expires keys by itself, and may since have given these a longer life.
    if (entry.author == kExpiryAuthor && entry.message == kExpiryMessage) return true;
    for (const Mutation& mutation : entry.mutations) {
      QS_ASSIGN_OR_RETURN(Lookup found, old.Find(mutation.key));
      std::optional<StoredEntry> last = found.TakeEntry();
      if (last ? last->index != entry.index : mutation.record.has_value()) continue;
      std::string line =
          fmt::format(R"({{"index":{},{})", entry.index, JsonField("key", mutation.key));
      if (last) {
        QS_ASSIGN_OR_RETURN(const Entry decoded, Decode(*std::move(last)));
        line += "," + JsonField("value", decoded.value);
        if (const int64_t expires = found.expires_micros(); expires != 0) {
          const std::string time = absl::FormatTime(
              "%E4Y-%m-%dT%H:%M:%E6SZ", absl::FromUnixMicros(expires), absl::UTCTimeZone());
          line += "," + JsonField("qs_expires", time);
        }
      }
      if ((bytes += line.size() + 2) > max_bytes) {
        return absl::ResourceExhaustedError(fmt::format("they take over {} MiB", max_bytes >> 20));
      }
      (mutation.record ? puts : deletes) << line << "}\n";
    }
    return true;
  };
  QS_RETURN_IF_ERROR(old.ReadLog(after + 1, old.index(), save));
  QS_RETURN_IF_ERROR(CloseDurably(puts, folder + "/puts.jsonl"));
  return CloseDurably(deletes, folder + "/deletes.jsonl");
}

// Makes the folder a backup. Damaged data is copied as it is, for a repair to read.
absl::Status SaveAll(Database& old, const std::string& folder) {
  QS_ASSIGN_OR_RETURN(const auto copy, Directory::Create(folder, Role::kReplica));
  const uint64_t number = copy->NewDataNumber();
  if (old.is_stand_in() || !old.engine().Checkpoint(copy->DataPath(number)).ok()) {
    copy->RemoveData(number);
    QS_RETURN_IF_ERROR(copy->CopyData(old.directory(), number));
  }
  return copy->Commit({.role = Role::kReplica, .data = number, .format = old.format()});
}

std::string DraftPath(const Database& old) { return old.directory().path() + "/set-aside.tmp"; }

// Fills an empty draft folder with `save`. A failure leaves no draft.
absl::Status WriteDraft(const Database& old,
                        absl::FunctionRef<absl::Status(const std::string&)> save) {
  const std::string draft = DraftPath(old);
  std::error_code ignored;
  fs::remove_all(draft, ignored);
  absl::Status status = CreateDurably(draft);
  if (status.ok()) status = save(draft);
  if (status.ok()) status = SyncPath(draft);
  if (!status.ok()) fs::remove_all(draft, ignored);
  return status;
}

// Renames the draft to `folder`, and returns a line for the operator.
absl::StatusOr<std::string> PublishDraft(const Database& old, const Lineage& next, Index common,
                                         const std::string& folder, bool from_log) {
  std::error_code error;
  fs::rename(DraftPath(old), folder, error);
  if (error) return FileError("rename", DraftPath(old), error);
  QS_RETURN_IF_ERROR(SyncPath(old.directory().path()));
  return fmt::format("generation {} lacks this node's writes after index {}; set aside in {} is {}",
                     next.generation(), common, folder,
                     from_log ? "what they changed: puts.jsonl, for `qs import`, and deletes.jsonl"
                              : "all the old data, for `qs export --dir`");
}

}  // namespace

absl::Status StartGeneration(Database& database, uint64_t min_generation) {
  const std::shared_ptr<const Lineage> lineage = database.lineage();
  const uint64_t known = std::max(lineage->generation(), database.directory().marker().deposed_by);
  if (known == UINT64_MAX) return absl::OutOfRangeError("no generation is left above this one");
  QS_RETURN_IF_ERROR(CheckGenerationStep(known, min_generation));
  // The generation comes first, so that no crash leaves a second root of the old one.
  QS_RETURN_IF_ERROR(
      database.SetLineage(lineage->Branch(database.index(), std::max(known + 1, min_generation))));
  return database.MakeCurrentAsRoot();
}

absl::StatusOr<std::string> SetAside(Database& old, const Lineage& next) {
  const Directory& directory = old.directory();
  const ReachedPosition reached = old.reached_position();
  const Index common = old.is_stand_in() ? 0 : old.lineage()->CommonIndex(next, old.index());
  std::error_code error;
  if (old.is_stand_in() ? !fs::exists(directory.DataPath(directory.marker().data), error) && !error
                        : common == old.index()) {
    return "";
  }
  const std::string folder =
      fmt::format("{}/set-aside.{}.{}", directory.path(), reached.generation, reached.index);
  const auto changes = [&](const std::string& draft) { return SaveChanges(old, common, draft); };
  const auto all = [&](const std::string& draft) { return SaveAll(old, draft); };
  const bool from_log = !old.is_stand_in() && WriteDraft(old, changes).ok();
  if (!from_log) QS_RETURN_IF_ERROR(WriteDraft(old, all));
  // An existing folder of that name is probably an earlier attempt's, but may not be, so it is
  // kept.
  std::string name = folder;
  for (int i = 2; fs::exists(name, error); ++i) name = fmt::format("{}-{}", folder, i);
  return PublishDraft(old, next, common, name, from_log);
}

absl::StatusOr<std::string> SetAsideFromLog(const Database& old, const Lineage& next) {
  constexpr int kMaxFolders = 8;
  constexpr uint64_t kMaxBytes = uint64_t{64} << 20;
  if (old.is_stand_in() || next.generation() <= old.lineage()->generation()) return "";
  const Index common = old.lineage()->CommonIndex(next, old.index());
  if (common == old.index()) return "";
  const std::string first = old.directory().path() + "/set-aside.replica";
  std::string folder = first;
  std::error_code ignored;
  for (int i = 2; fs::exists(folder, ignored); ++i) {
    if (i > kMaxFolders)
      return absl::ResourceExhaustedError("delete the folders set-aside.replica*");
    folder = fmt::format("{}-{}", first, i);
  }
  QS_RETURN_IF_ERROR(WriteDraft(
      old, [&](const std::string& draft) { return SaveChanges(old, common, draft, kMaxBytes); }));
  return PublishDraft(old, next, common, folder, /*from_log=*/true);
}

}  // namespace qs::internal
