// The commands other than serve. main.cc fills in their arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/target.h"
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
  std::string value;  // "-" reads standard input. Only for put.
  std::optional<Index> if_index;
};
Outcome RunPut(const Target& target, const WriteArgs& args);
Outcome RunDel(const Target& target, const WriteArgs& args);

struct GetArgs {
  std::string key;
  std::optional<Index> at;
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

struct SpanArgs {
  Index first = 0;
  std::optional<Index> last;
  bool json = false;  // Only for diff.
};
Outcome RunDiff(const Target& target, const SpanArgs& args);
Outcome RunRevert(const Target& target, const SpanArgs& args);

struct ImportArgs {
  std::string file;
  std::string format;  // Empty to go by the file's name.
  Columns columns;
  bool no_header = false;
  std::optional<char> delimiter;
  bool no_quotes = false;
  bool strip_apostrophes = false;
  std::optional<std::string> sync_prefix;
  std::string max_delete;  // A count or a percentage. Empty for the default.
  bool dry_run = false;
};
Outcome RunImport(const Target& target, const ImportArgs& args);

struct ExportArgs {
  std::string prefix;
  std::string output = "-";  // A file, or standard output.
  std::string format;        // Empty to go by the file's name.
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
