// The file or directory that an import reads, as edits that are known to be writable.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "cli/commands.h"
#include "cli/edit_writer.h"
#include "formats/format.h"
#include "util/io.h"

namespace qs::program {

class ImportSource {
 public:
  // `args` must outlive it. A directory is read without `database_dir`, which may be empty.
  static absl::StatusOr<ImportSource> Open(const ImportArgs& args, const std::string& database_dir);

  // Reads from the start, showing `label` beside the progress. A record whose time to live has
  // passed is left out.
  absl::Status Read(std::string_view label, const std::function<absl::Status(Edit)>& visit);
  absl::Status CopyTo(EditWriter& writer, std::string_view label);

  bool can_read_twice() const { return input_ == nullptr || input_->size_bytes().has_value(); }

  // For the end of a summary: what the first reading found repeated or expired. Usually empty.
  const std::string& remarks() const { return remarks_; }

 private:
  explicit ImportSource(const ImportArgs& args) : args_(&args) {}

  absl::Status Check(const Record& record) const;

  const ImportArgs* args_;
  std::string database_dir_;
  std::unique_ptr<Input> input_;  // Null for a directory.
  ChosenFormat format_;
  bool started_ = false;
  std::string remarks_;
};

}  // namespace qs::program
