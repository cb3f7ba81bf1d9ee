// qs repair: saves what is left of a damaged root, and says what was lost.
#include "cli/commands.h"
#include "qs/recovery.h"
#include "util/io.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

std::string Describe(const RepairReport::KeyRange& range) {
  if (range.begin.empty() && range.end.empty()) return "any key";
  return fmt::format("keys from {} up to {}",
                     range.begin.empty() ? "the first" : Quote(range.begin),
                     range.end.empty() ? "the end" : Quote(range.end));
}

std::string Describe(const RepairReport& report) {
  std::string text = fmt::format(
      "{}\nsaved {}{}, as of index {}\n", OneLine(report.cause), Counted(report.keys, "key"),
      report.expected_keys ? fmt::format(" of {}", *report.expected_keys) : " of an unknown number",
      report.index);
  for (const auto& [first, last] : report.lost_writes) {
    text += fmt::format("may be missing: writes {} to {}\n", first, last);
  }
  for (const RepairReport::KeyRange& range : report.doubtful_keys) {
    text += fmt::format("may be missing, older or undeleted: {}\n", Describe(range));
  }
  return text;
}

}  // namespace

Outcome RunRepair(const Target& target, const RecoveryArgs& args) {
  QS_ASSIGN_OR_RETURN(const std::string dir, ClosedDir(target, "repair"));
  QS_ASSIGN_OR_RETURN(const RepairReport report,
                      Repair(dir, {args.min_generation, args.last_copy}));
  for (const std::string& line : report.dropped) QS_RETURN_IF_ERROR(Print(OneLine(line) + "\n"));
  if (report.cause.empty()) {
    Note(fmt::format("the data in {} is whole", dir));
    return Exit::kSuccess;
  }
  QS_RETURN_IF_ERROR(Print(Describe(report)));
  QS_RETURN_IF_ERROR(Flush());
  if (!report.set_aside.empty()) {
    Note(fmt::format("the damaged files are in {}; remove them when they are no longer needed",
                     report.set_aside));
  }
  QS_RETURN_IF_ERROR(NoteGeneration(dir, report.generation).status());
  const bool whole = report.lost_writes.empty() && report.doubtful_keys.empty() &&
                     report.expected_keys == report.keys;
  return whole ? Exit::kSuccess : Exit::kAbsentOrDifferent;
}

}  // namespace qs::program
