#include "cli/import_source.h"

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "formats/tree.h"
#include "util/status.h"
#include "util/text.h"

namespace qs::program {
namespace {

// Counts the records that repeat a key. To bound its memory it keeps hashes, and only of the first
// few million keys, which is enough to show a wrong key column.
class RepeatCounter {
 public:
  void Add(std::string_view key) {
    ++records_;
    if (hashes_.size() < kMostHashes) hashes_.push_back(std::hash<std::string_view>()(key));
  }

  std::string Remark() {
    std::sort(hashes_.begin(), hashes_.end());
    const uint64_t repeats = hashes_.end() - std::unique(hashes_.begin(), hashes_.end());
    if (repeats == 0) return "";
    return fmt::format("; the {} have {} {}, and the last record of each key wins",
                       Counted(records_, "record"), records_ > kMostHashes ? "at most" : "only",
                       Counted(records_ - repeats, "key"));
  }

 private:
  static constexpr size_t kMostHashes = size_t{4} << 20;

  std::vector<size_t> hashes_;
  uint64_t records_ = 0;
};

}  // namespace

absl::StatusOr<ImportSource> ImportSource::Open(const ImportArgs& args,
                                                const std::string& database_dir) {
  std::error_code ignored;
  const bool is_tree = args.file != "-" && std::filesystem::is_directory(args.file, ignored);
  if ((is_tree || !IsTable(args.format.value_or(TableOrJsonLines(args.file)))) &&
      (args.no_header || args.delimiter || args.no_quotes || args.strip_apostrophes)) {
    return Invalid(
        "--no-header, --delimiter, --no-quotes and --strip-apostrophes are for tables; add "
        "--format csv or tsv");
  }
  ImportSource source(args);
  if (is_tree) {
    source.database_dir_ = database_dir;
    if (!args.format && args.columns == Columns()) return source;
    return Invalid(
        "{} is a directory, whose files are stored as they are; it has no format or columns",
        args.file);
  }
  QS_ASSIGN_OR_RETURN(source.input_, Input::Open(args.file));
  QS_ASSIGN_OR_RETURN(source.format_, ChooseFormat(*source.input_, args.format, args.columns));
  return source;
}

absl::Status ImportSource::Check(const Record& record) const {
  if (record.key.size() == args_->prefix.size()) return Invalid("the key is empty");
  if (record.key.size() > kMaxKeyBytes) {
    return Invalid("the key has {} bytes; the limit is {}", record.key.size(), kMaxKeyBytes);
  }
  if (record.value.size() > kMaxValueBytes) {
    return Invalid("the value has {} bytes; the limit is {}", record.value.size(), kMaxValueBytes);
  }
  if (args_->sync_prefix && !record.key.starts_with(*args_->sync_prefix)) {
    return Invalid("the key {} is outside the prefix {}{}", Quote(record.key),
                   Quote(*args_->sync_prefix),
                   args_->prefix.empty() ? " (--prefix puts one before every key)" : "");
  }
  return absl::OkStatus();
}

absl::Status ImportSource::Read(std::string_view label,
                                const std::function<absl::Status(Edit)>& visit) {
  const bool first = !std::exchange(started_, true);
  if (!first && input_) QS_RETURN_IF_ERROR(input_->Rewind());
  Progress progress(label, input_ ? input_->size_bytes() : std::nullopt);
  RepeatCounter repeats;
  uint64_t expired = 0;
  const RecordVisitor take = [&](Record record) {
    record.key.insert(0, args_->prefix);
    if (const absl::Status status = Check(record); !status.ok()) {
      return input_ ? input_->ErrorAt(record.line, Message(status)) : Within(args_->file, status);
    }
    QS_RETURN_IF_ERROR(CheckInterrupt());
    progress.Advance(input_ ? input_->bytes_read() : 0);
    if (record.expires != absl::InfiniteFuture() && record.expires <= absl::Now()) {
      ++expired;
      return absl::OkStatus();
    }
    if (first) repeats.Add(record.key);
    return visit({std::move(record.key), std::move(record.value), record.expires, record.line});
  };
  const NoteVisitor note = [first](const std::string& text) {
    if (first) Note(text);
  };
  const TableLayout layout = {.delimiter = args_->delimiter,
                              .header = !args_->no_header,
                              .quotes = !args_->no_quotes,
                              .strip_apostrophes = args_->strip_apostrophes,
                              .require_line_end = args_->sync_prefix.has_value()};
  QS_RETURN_IF_ERROR(input_ ? ReadRecords(*input_, format_, layout, args_->columns, take, note)
                            : ReadTree(args_->file, database_dir_, take, note));
  if (!first) return absl::OkStatus();
  remarks_ = repeats.Remark();
  if (expired > 0) remarks_ += fmt::format("; left out {}", Counted(expired, "expired record"));
  return absl::OkStatus();
}

absl::Status ImportSource::CopyTo(EditWriter& writer, std::string_view label) {
  QS_RETURN_IF_ERROR(Read(label, [&writer](Edit edit) { return writer.Add(std::move(edit)); }));
  return writer.Finish();
}

}  // namespace qs::program
