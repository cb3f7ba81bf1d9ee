// The commands other than serve. command_flags.cc fills in their arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/delete_guard.h"
#include "cli/moment.h"
#include "cli/target.h"
#include "formats/format.h"
#include "formats/record.h"
#include "qs/scan.h"

namespace qs::program {

// The exit code. An error exits with kErrorExit.
enum class Exit : uint8_t { kSuccess = 0, kAbsentOrDifferent = 1 };
inline constexpr int kErrorExit = 2;
using Outcome = absl::StatusOr<Exit>;

Outcome RunInit(const Target& target);

struct WriteArgs {
  std::string key;
  std::optional<Index> if_index;
  // Only for put.
  std::string value;  // "-" reads standard input.
  absl::Duration ttl = absl::InfiniteDuration();
  // Only for del.
  bool prefix = false;  // `key` is one.
  DeleteGuard max_delete;
  bool dry_run = false;
};
Outcome RunPut(const Target& target, const WriteArgs& args);
Outcome RunDel(const Target& target, const WriteArgs& args);

struct GetArgs {
  std::string key;
  std::optional<Moment> at;
  std::optional<Index> wait_for;
  absl::Duration max_age = absl::InfiniteDuration();
};
Outcome RunGet(const Target& target, const GetArgs& args);

struct FirstArgs {
  std::vector<std::string> keys;
  absl::Duration max_age = absl::InfiniteDuration();
  bool json = false;
};
Outcome RunFirst(const Target& target, const FirstArgs& args);

struct ScanArgs {
  ScanOptions range;
  bool json = false;
};
Outcome RunScan(const Target& target, const ScanArgs& args);

struct WatchArgs {
  std::string prefix;
  std::string after;  // "now", or all or part of a cursor. Empty to start with the contents.
  absl::Duration max_age = absl::InfiniteDuration();
  bool keys_only = false;
  bool json = false;
};
Outcome RunWatch(const Target& target, const WatchArgs& args);

struct HistoryArgs {
  std::string key;
  uint64_t limit = 0;
  bool json = false;
};
Outcome RunHistory(const Target& target, const HistoryArgs& args);

struct LogArgs {
  std::string prefix;
  std::optional<std::string> author;
  std::optional<Moment> since;
  std::optional<Moment> until;
  uint64_t limit = 100;
  uint64_t max_keys = 10;
  bool json = false;
};
Outcome RunLog(const Target& target, const LogArgs& args);

struct SpanArgs {
  Moment first;
  std::optional<Moment> last;
  bool json = false;  // Only for diff.
};
Outcome RunDiff(const Target& target, const SpanArgs& args);
Outcome RunRevert(const Target& target, const SpanArgs& args);

struct ImportArgs {
  std::string file;              // Or a directory.
  std::optional<Format> format;  // None to go by the file's name.
  std::string prefix;            // Is put before every key.
  Columns columns;
  bool no_header = false;
  std::optional<char> delimiter;
  bool no_quotes = false;
  bool strip_apostrophes = false;
  std::optional<std::string> sync_prefix;
  DeleteGuard max_delete;
  bool allow_parts = false;
  bool dry_run = false;
};
Outcome RunImport(const Target& target, const ImportArgs& args);

struct ExportArgs {
  std::string prefix;
  std::string output = "-";      // A file, or standard output.
  std::optional<Format> format;  // None to go by the file's name.
  bool drop_ttl = false;
  std::string to_dir;  // In place of `output`.
  bool watch = false;
  std::string exec;
};
Outcome RunExport(const Target& target, const ExportArgs& args);

struct StatusArgs {
  bool json = false;
};
Outcome RunStatus(const Target& target, const StatusArgs& args);

struct TopologyArgs {
  bool dot = false;
  bool json = false;
};
Outcome RunTopology(const Target& target, const TopologyArgs& args);

struct VerifyArgs {
  std::string against_server;
  std::string against_dir;
};
Outcome RunVerify(const Target& target, const VerifyArgs& args);

struct RecoveryArgs {
  std::string backup;  // Not for promote or repair.
  uint64_t min_generation = 0;
  std::optional<Index> at;  // Only for a restore from an archive.
  bool last_copy = false;   // Only for repair.
};
Outcome RunBackup(const Target& target, const RecoveryArgs& args);
Outcome RunRestore(const Target& target, const RecoveryArgs& args);
Outcome RunPromote(const Target& target, const RecoveryArgs& args);
Outcome RunRepair(const Target& target, const RecoveryArgs& args);
// The database's directory, for a command that cannot work through a server.
absl::StatusOr<std::string> ClosedDir(const Target& target, std::string_view command);
// Says that `dir` has become a root.
Outcome NoteGeneration(const std::string& dir, const absl::StatusOr<uint64_t>& generation);

struct WorkingSetArgs {
  std::string file;
  bool json = false;
};
Outcome RunWorkingSet(const WorkingSetArgs& args);

}  // namespace qs::program
